"""The `partywall` command: runs the tree of commands, and turns what ends it into an exit status."""

import io
import sys

from partywall.core.errors import PartywallError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may be beyond the locale's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from partywall.cli._app import app  # here, so that Ctrl-C during the import is caught too

        app(prog_name="partywall")
    except KeyboardInterrupt:
        sys.exit(130)
    except PartywallError as error:
        from partywall.cli._tables import printable

        print(*map(printable, f"error: {error}".split("\n")), sep="\n", file=sys.stderr)
        sys.exit(2)
