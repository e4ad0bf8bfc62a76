"""`partywall vllm`: starts stock vLLM with the plug-in, and keeps it told of the shared prefixes."""

import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from partywall.core.declaration import Signer
from partywall.core.errors import InvalidRequest, SetupError
from partywall.vllm_plugin.flags import flags_for
from partywall.vllm_plugin.settings import FOLDER_VARIABLE, Handover, Settings
from partywall.vllm_plugin.support import INSTALL_ADVICE, SCHEDULER, WORKER_EXTENSION, check_version

if TYPE_CHECKING:
    from partywall.checkpoint.hub import Checkpoint
    from partywall.config.models import ModelConfig

REFRESH_SECONDS = 2.0  # how long after midnight a prefix may still hold yesterday's date
EXIT_SECONDS = 30.0  # how long vLLM's server may outlive its engine

_PLUGIN_FLAGS = {"--scheduler-cls": SCHEDULER, "--worker-extension-cls": WORKER_EXTENSION}


def command(
    config: Annotated[
        Path, typer.Option(metavar="FILE", envvar="PARTYWALL_CONFIG", help="The gateway's config file.")
    ],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="ARGS", help="Flags for `vllm serve`, after `--`.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which of its models to serve, if several use vLLM.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Try each promise on a private replica, print the results and stop."),
    ] = False,
) -> None:
    """Start vLLM with shared prefixes, an allowance for each tenant, and zeroed pages.

    With --check, exits with 0 if every promise that the replica offers holds, and with 1 if one fails.
    """
    from partywall.checkpoint.hub import find_checkpoint
    from partywall.config.loading import load_config

    chosen = _choose(load_config(config).models, model, config)
    _check_arguments(args or [], check)
    _check_logging(chosen, args or [])
    version = _installed_version()
    checkpoint = find_checkpoint(chosen.source, chosen.revision, weights=False)
    arguments = _vllm_arguments(chosen, flags_for(checkpoint.text_config, version), args or [])
    current_settings = _settings_source(chosen, checkpoint)
    with tempfile.TemporaryDirectory(prefix="partywall-vllm-") as folder:
        if check:
            status = _check(arguments, Path(folder), current_settings())
        else:
            status = _supervise(arguments, Path(folder), current_settings)
    raise typer.Exit(status)


def _choose(models: "Sequence[ModelConfig]", name: str | None, file: Path) -> "ModelConfig":
    models = [model for model in models if not model.provider]
    if name is not None:
        found = [model for model in models if model.name == name]
    else:
        found = [model for model in models if model.upstream and model.upstream.kind == "vllm"] or [*models]
    if len(found) != 1:
        names = ", ".join(model.name for model in models)
        raise SetupError(
            f"give --model one of the models in {file}: {names}" if models else f"{file} has no models"
        )
    return found[0]


def _flag_names(args: Sequence[str]) -> set[str]:
    return {arg.partition("=")[0].replace("_", "-").replace("--no-", "--") for arg in args}


def _check_arguments(args: Sequence[str], check: bool) -> None:
    if args and not args[0].startswith("-"):
        raise SetupError(
            f"the model comes from the config file: drop {args[0]!r}, and give only flags after --"
        )
    if taken := sorted(_flag_names(args) & _PLUGIN_FLAGS.keys()):
        raise SetupError(f"the plug-in sets {taken[0]} itself: drop it")
    if check and (
        found := sorted(flag for flag in _flag_names(args) if flag.startswith(("--ssl-", "--uds")))
    ):
        raise SetupError(f"--check reaches its replica over plain HTTP on loopback: drop {found[0]}")


def _check_logging(model: "ModelConfig", args: Sequence[str]) -> None:
    """vLLM keeps prompts out of its log of requests, but a declaration travels among the parameters."""
    logs_requests = any(arg.replace("_", "-") == "--enable-log-requests" for arg in args)
    if logs_requests and model.upstream and model.upstream.prefix_secret_env:
        raise SetupError(
            "--enable-log-requests would log the shared prefixes and their audiences as gateways declare "
            "them: drop it, or prefix_secret_env"
        )


def _vllm_arguments(model: "ModelConfig", needed: Sequence[str], args: Sequence[str]) -> list[str]:
    given = _flag_names(args)
    defaults = {
        # vLLM would listen on every interface, and whoever reaches it can claim to be any tenant.
        "--host": ["127.0.0.1"],
        "--served-model-name": [*dict.fromkeys([model.name, model.source])],
        "--revision": [model.revision] if model.revision else [],
        "--max-model-len": [str(model.max_model_len)] if model.max_model_len else [],
    }
    return [
        "serve",
        model.source,
        *(
            part
            for flag, values in defaults.items()
            if values and flag not in given
            for part in (flag, *values)
        ),
        *(flag for flag in needed if flag not in given),
        *args,
        "--enable-prompt-tokens-details",
        *(part for flag in _PLUGIN_FLAGS.items() for part in flag),
    ]


def _installed_version() -> str:
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        raise SetupError(f"vLLM is not installed beside partywall: {INSTALL_ADVICE}") from None
    check_version(version)
    return version


def _settings_source(model: "ModelConfig", checkpoint: "Checkpoint") -> Callable[[], Settings]:
    """The function gives other prefixes when a template's date has changed."""
    from partywall.core.admission import check_ids
    from partywall.text.prefixes import DeclaredPrefix
    from partywall.text.template import ChatTemplate
    from partywall.text.template_files import read_templates
    from partywall.text.tokenizer import Tokenizer

    tokenizer = Tokenizer(checkpoint)
    template = ChatTemplate.load(checkpoint, tokenizer, model.reply_format)
    declared = [DeclaredPrefix(prefix, tokenizer, template) for prefix in model.shared_prefixes]
    is_dated = any("strftime_now" in text for text in read_templates(checkpoint, tokenizer.settings).values())
    secret_variable = model.upstream.prefix_secret_env if model.upstream else None
    Signer.from_environment(secret_variable)  # so that a missing secret is told before the model loads

    def encode() -> Settings:
        return Settings(
            tuple(prefix.encode() for prefix in declared),
            eviction=model.eviction,
            working_share=model.working_share,
            pinned_tokens=model.pinned_tokens,
            spare_pages=len(declared) if is_dated else 0,  # a later date may fill one more page
            secret_variable=secret_variable,
        )

    first = encode()
    try:
        for prefix in first.prefixes:
            check_ids(prefix.ids, checkpoint.vocab_size or 2**32, "a shared prefix")
    except InvalidRequest as error:
        raise SetupError(str(error)) from None
    return encode if is_dated else lambda: first


def _supervise(arguments: Sequence[str], folder: Path, current_settings: Callable[[], Settings]) -> int:
    handover = Handover(folder)
    handover.write(settings := current_settings())
    with _running_vllm(arguments, folder) as vllm:
        while _still_runs(vllm, handover):
            if (latest := current_settings()) != settings:
                handover.write(settings := latest)
    return vllm.returncode if vllm.returncode >= 0 else 128 - vllm.returncode


def _check(arguments: Sequence[str], folder: Path, settings: Settings) -> int:
    from partywall.vllm_plugin.check import PrivateReplica, check_promises

    handover, replica = Handover(folder), PrivateReplica()
    # The check makes up a prefix of one page, if the config has none that long.
    settings = replace(
        settings, spare_pages=settings.spare_pages + 1, pinned_tokens=settings.pinned_tokens or None
    )
    handover.write(settings)
    with _running_vllm([*arguments, *replica.flags], folder, stdout=sys.stderr) as vllm:
        while not replica.is_up():
            if not _still_runs(vllm, handover):
                raise handover.refusal() or SetupError("vLLM stopped before the check: see its log above")
        results = check_promises(replica, settings, handover.write)
    for result in results:
        print(f"{result.promise} {result.verdict}: {result.evidence}")
    return int(any(result.verdict == "FAILS" for result in results))


@contextmanager
def _running_vllm(
    arguments: Sequence[str], folder: Path, stdout: TextIO | None = None
) -> "Iterator[subprocess.Popen[bytes]]":
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", *arguments],
        env={**os.environ, FOLDER_VARIABLE: str(folder)},
        stdout=stdout,
    ) as vllm:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: vllm.send_signal(number))
        try:
            yield vllm
        finally:
            vllm.terminate()
    if refusal := Handover(folder).refusal():
        raise refusal


def _still_runs(vllm: "subprocess.Popen[bytes]", handover: Handover) -> bool:
    """The plug-in's own requests run while the server starts. If one kills the engine, the server hangs."""
    engine = handover.engine()
    if engine is None or _is_alive(engine):
        return not _ends_within(vllm, REFRESH_SECONDS)
    if _ends_within(vllm, EXIT_SECONDS):
        return False
    vllm.kill()
    raise SetupError("vLLM's engine died: see its log above")


def _is_alive(pid: int) -> bool:
    import psutil

    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True
