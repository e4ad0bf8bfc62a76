"""partywall serve"""

import os
import signal
from typing import TYPE_CHECKING, Annotated

import typer

from partywall.cli._store import ConfigFile, DataDir
from partywall.core.errors import SetupError

if TYPE_CHECKING:
    from partywall.config.server import ServerConfig


def command(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Names on the hub, or folders.")
    ] = None,
    config_file: ConfigFile = None,
    data_dir: DataDir = None,
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The address for tenants.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="N", help="The port for tenants.", show_default="8000")
    ] = None,
    admin_port: Annotated[
        int | None, typer.Option(metavar="N", help="The port for the operator.", show_default="8001")
    ] = None,
) -> None:
    """Serve models to tenants. SIGHUP reads the config file again."""
    signal.signal(signal.SIGINT, _abandon_start)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])  # until the server can reload
    from partywall.config.loading import load_config

    flags = {"data_dir": data_dir, "host": host, "port": port, "admin_port": admin_port}
    sources = [{"source": source} for source in models] if models else None

    def read_config() -> "ServerConfig":
        config = load_config(config_file, {**flags, "models": sources})
        if config.models:
            return config
        if config_file:
            raise SetupError(f"{config_file} names no models: add a `models:` list")
        raise SetupError(
            "name a model, as in `partywall serve HuggingFaceTB/SmolLM2-135M-Instruct`, or give --config"
        )

    config = read_config()

    from partywall.cli._banner import announce
    from partywall.server import ConfigSource, run

    run(config, ConfigSource(config_file, read_config), announce)


def _abandon_start(*_: object) -> None:
    """Nothing needs saving yet. A KeyboardInterrupt would wait for downloads, or be lost in the compiler."""
    os.write(2, b"Stopped before it was ready. Run the same command to start again.\n")
    os._exit(128 + signal.SIGINT)
