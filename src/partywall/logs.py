"""One line for each event, as JSON or as text. Give an event its values with `extra={"fields": {...}}`."""

import logging
import sys
import traceback
from datetime import UTC, datetime
from typing import Any

import orjson

from partywall.core.errors import PartywallError


def configure_logging(log_format: str, level: str) -> None:
    as_text = sys.stderr.isatty() if log_format == "auto" else log_format == "text"
    handler = logging.StreamHandler()
    handler.setFormatter(_Text() if as_text else _Json())
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _number(level)), force=True)
    logging.getLogger("partywall").setLevel(_number(level))
    logging.captureWarnings(True)
    # No line shows these, and finding them is half the cost of one.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and record.exc_info[1]:
            line["traceback"] = _traceback(record.exc_info[1])
        return orjson.dumps(line, default=str, option=orjson.OPT_UTC_Z).decode()


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.formatTime(record, "%H:%M:%S"), record.levelname.lower(), record.getMessage()]
        for name, value in getattr(record, "fields", {}).items():
            if value is not None:
                text = str(value)
                words.append(f"{name}={text if text.isprintable() and ' ' not in text else repr(text)}")
        line = " ".join(words)
        return f"{line}\n{_traceback(record.exc_info[1])}" if record.exc_info and record.exc_info[1] else line


def _traceback(error: BaseException) -> str:
    """Where it happened and its type. A library's message may quote a prompt, so only ours are shown."""
    chain: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__
    return "\nwhich led to\n".join(
        "".join(traceback.format_tb(link.__traceback__))
        + type(link).__name__
        + (f": {link}" if isinstance(link, PartywallError | OSError | MemoryError) else "")
        for link in reversed(chain)
    )


def _number(level: str) -> int:
    return logging.getLevelNamesMapping()[level.upper()]
