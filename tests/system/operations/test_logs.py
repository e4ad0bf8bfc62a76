import json
import subprocess
import sys

import pytest

START = """
import logging, sys
from partywall.logs import configure_logging
configure_logging(sys.argv[1], "info")
log = logging.getLogger("partywall.test")
"""


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_a_traceback_has_no_librarys_message(log_format):
    script = f"""{START}
try:
    try: {{}}["PROMPT".lower()]
    except KeyError as error: raise ValueError(str(error)) from error
except ValueError: log.exception("failed", extra={{"fields": {{"tenant": "a\\nforged line"}}}})
"""
    logged = subprocess.run([sys.executable, "-c", script, log_format], capture_output=True, text=True).stderr
    assert "KeyError" in logged
    assert "ValueError" in logged
    assert "prompt" not in logged
    assert "\nforged" not in logged
    if log_format == "json":
        assert json.loads(logged)["event"] == "failed"


def test_a_log_that_no_one_reads_stalls_nothing():
    script = f"{START}for _ in range(30_000): log.info('a line')\nprint('done', flush=True)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, "json"], **pipes) as process:
        assert process.stdout.readline() == b"done\n"
