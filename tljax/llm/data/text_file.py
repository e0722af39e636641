"""Text files as people save them."""

import codecs
import os
from pathlib import Path

MOST_BYTES = 1 << 30

# UTF-32's marks come first, because one of them starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, without its byte order mark and with "\\n" line ends."""
    path = Path(path).expanduser()
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MOST_BYTES >> 30} GB for a text file")
    raw = path.read_bytes()
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None) or _unmarked_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{path}:{line}: this is not {encoding.upper()} text; save the file as UTF-8"
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} holds binary data, not text")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _unmarked_encoding(raw: bytes) -> str:
    """UTF-16 with no mark shows in the zero bytes of its ASCII characters. A stray zero is too few."""
    start = raw[:4096]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) < max(2, len(start) / 16):
        return "utf-8"
    return "utf-16-be" if even > odd else "utf-16-le"
