"""Text files as people save them."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

MOST_BYTES = 1 << 30

_CHUNK = 1 << 18
_SAMPLE = 4096
_GZIP = b"\x1f\x8b"
# UTF-32's marks come first, because one of them starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Between them, these hold the characters in daily use in East Asia.
_NATIONAL_SETS = ("gb2312", "big5", "shift_jis", "euc_kr")
_FEWEST_TO_JUDGE = 12


class EncodingError(ValueError):
    """The bytes are not text in the encoding that they were taken for."""


def read_text(path: str | os.PathLike[str]) -> str:
    """The text of a file in UTF-8, UTF-16 or UTF-32, without its byte order mark and with "\\n" line ends."""
    return "".join(text_chunks(Path(path).expanduser()))


def text_chunks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """`read_text`, a part at a time. The file may be gzipped."""
    raws = _byte_chunks(path)
    raw = next(raws, b"")
    encoding = encoding or _encoding(raw[:_SAMPLE])
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, is_first = 1, True
    while True:
        try:
            text = decoder.decode(raw, final=not raw)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            cause = f"this is not {encoding.upper()} text, or its encoding is not marked"
            raise EncodingError(f"{path}:{line}: {cause}; save the file as UTF-8") from None
        if "\0" in text:
            raise ValueError(f"{path} holds binary data, or UTF-16 with no byte order mark: save it as UTF-8")
        yield text.removeprefix("\ufeff") if is_first else text
        if not raw:
            return
        raw, line, is_first = next(raws, b""), line + text.count("\n"), False


def _byte_chunks(path: Path) -> Iterator[bytes]:
    too_large = ValueError(f"{path} is larger than the limit of {MOST_BYTES >> 30} GB for a text file")
    if path.stat().st_size > MOST_BYTES:
        raise too_large
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        size = 0
        try:
            while raw := stream.read(_CHUNK):
                if (size := size + len(raw)) > MOST_BYTES:
                    raise too_large
                yield raw
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise ValueError(f"{path} is a damaged or incomplete gzip file") from None


def _encoding(start: bytes) -> str:
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    is_utf8 = "\ufffd" not in start.decode("utf-8", "replace")[:-1]
    if is_utf8 and b"\0" not in start:
        return "utf-8"
    # Chinese in UTF-16 has few zero bytes, and those of U+4E00 and U+3000 lie on the other side from ASCII's.
    shares = {name: _everyday_share(start, name) for name in ("utf-16-le", "utf-16-be")}
    likeliest = max(shares, key=shares.__getitem__)
    has_enough = start.count(0) > 1 or (not is_utf8 and len(start) >= 2 * _FEWEST_TO_JUDGE)
    if shares[likeliest] >= 0.95 and has_enough:
        return likeliest
    # Other scripts show in the zero bytes of their spaces. A stray zero is too few.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) < max(2, len(start) / 16):
        return "utf-8"
    by_zeros = "utf-16-be" if even > odd else "utf-16-le"
    return by_zeros if by_zeros == likeliest or " " in start.decode(by_zeros, "replace") else likeliest


def _everyday_share(raw: bytes, encoding: str) -> float:
    """Of the characters that `raw` decodes to. ASCII counts for a little more, so that it breaks a tie."""
    text = raw.decode(encoding, "replace")
    plain = sum(character in "\t\r\n" or " " <= character < "\x7f" for character in text)
    others = (character for character in text if character > "\x7f")
    national = sum(any(character.encode(name, "ignore") for name in _NATIONAL_SETS) for character in others)
    return (1.01 * plain + national) / max(len(text), 1)
