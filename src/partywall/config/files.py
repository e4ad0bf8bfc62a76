"""Reads text files as people save them."""

import codecs
from pathlib import Path

from partywall.core.errors import SetupError

MAX_FILE_BYTES = 16 * 2**20


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark and with LF line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is larger than {MAX_FILE_BYTES // 2**20} MiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: the text is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise SetupError(f"{path} holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
