"""One line for each event, as JSON or as text. Give an event its values with `extra={"fields": {...}}`."""

import logging
import os
import sys
import threading
import time
import traceback
from collections import deque
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import orjson

from partywall.core.errors import PartywallError

MAX_UNWRITTEN_LINES = 20_000
WRITE_INTERVAL = 0.05


def configure_logging(log_format: str, level: str) -> None:
    as_text = sys.stderr.isatty() if log_format == "auto" else log_format == "text"
    handler = _Background()
    handler.setFormatter(_Text() if as_text else _Json())
    logging.basicConfig(handlers=[handler], force=True)
    set_log_level(level)
    logging.captureWarnings(True)
    # No line shows these, and finding them is half the cost of one.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None


def set_log_level(level: str) -> None:
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.getLogger().setLevel(max(logging.WARNING, number))
    logging.getLogger("partywall").setLevel(number)


class _Background(logging.Handler):
    """Writes to standard error from a thread, so that a reader who stalls can't stall the server."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: deque[str] = deque()
        self._dropped = 0
        self._writing = False
        threading.Thread(target=self._write_for_ever, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._lines) >= MAX_UNWRITTEN_LINES:
            self._dropped += 1
            return
        if self._dropped:
            notice = {"levelname": "WARNING", "msg": f"{self._dropped} log lines were dropped unread"}
            self._lines.append(self.format(logging.makeLogRecord(notice)))
            self._dropped = 0
        try:
            self._lines.append(self.format(record))
        except Exception:
            self.handleError(record)

    def flush(self) -> None:
        deadline = time.monotonic() + 2
        while (self._lines or self._writing) and time.monotonic() < deadline:
            time.sleep(WRITE_INTERVAL / 5)

    def _write_for_ever(self) -> None:
        while True:
            time.sleep(WRITE_INTERVAL)
            self._writing = True
            data = "".join(f"{self._lines.popleft()}\n" for _ in range(len(self._lines))).encode(
                errors="replace"
            )
            with suppress(OSError):  # a full disk or a closed pipe leaves nowhere to say so
                while data:
                    data = data[os.write(2, data) :]
            self._writing = False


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
