"""Runs a `partywall` command in this process, which spares it the imports."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from partywall.cli.main import main


def command(*arguments, stdin=""):
    with (
        patch.object(sys, "argv", ["partywall", *map(str, arguments)]),
        patch.object(sys, "stdin", io.StringIO(stdin)),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return SimpleNamespace(status=stopped.value.code, out=out.getvalue(), err=err.getvalue())
