"""The tutorial's own commands, in one shell, print what it shows."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.services import free_port

TUTORIAL = Path(__file__).parents[2] / "docs/tutorial.md"
END_OF_STEP = "--- end of step ---"


def undated(output):
    return re.sub(r"\d{4}-\d\d-\d\d", "DATE", output).strip()


def test_the_tutorial_serves_two_customers_with_budgets(tmp_path):
    ports = {"PARTYWALL_PORT": str(free_port()), "PARTYWALL_ADMIN_PORT": str(free_port())}
    moved = dict(zip(("8000", "8001"), ports.values(), strict=True))
    text = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: moved[port[0]], TUTORIAL.read_text())
    install, *steps = re.findall(r"(?s)```sh\n(.*?)```\s*(?:```text\n(.*?)```)?", text)
    assert "pip install" in install[0]  # which the tests' own environment stands in for

    script = "".join(f"{commands}echo '{END_OF_STEP}'\n" for commands, _ in steps)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=tmp_path,
        env=os.environ | ports | {"PATH": path},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            printed = shell.communicate(timeout=600)[0]
        finally:
            with suppress(ProcessLookupError):  # a step that fails leaves the server behind
                os.killpg(shell.pid, signal.SIGKILL)

    assert shell.returncode == 0, printed
    for (commands, shown), output in zip(steps, printed.split(END_OF_STEP)[:-1], strict=True):
        assert not shown or undated(output) == undated(shown), commands
