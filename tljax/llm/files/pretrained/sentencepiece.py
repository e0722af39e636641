"""Reading tokenizer.model, a protocol buffer of which a few fields matter here."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tljax.llm.files.disk import read_whole
from tljax.llm.files.token_table import TokenTable, TokenType

_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_TEXT, _PIECE_SCORE, _PIECE_TYPE = 1, 2, 3
_TRAINER_ALGORITHM, _BPE = 3, 2
_NORMALIZER_MAP, _NORMALIZER_DUMMY_PREFIX, _NORMALIZER_SQUEEZES_SPACES = 2, 3, 4
_VARINT, _SIZED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def read_sentencepiece(path: Path, table: TokenTable, user_defined: int = TokenType.NORMAL) -> dict[str, Any]:
    """Fill `table`, and return the other `tokenizer.ggml` settings. `user_defined` pieces get that type."""
    data = read_whole(path)
    try:
        fields = [(number, dict(_fields(body))) for number, body in _fields(data) if number <= _NORMALIZER]
        pieces = [_piece(body, user_defined) for number, body in fields if number == _PIECE]
    except (IndexError, KeyError, TypeError, UnicodeDecodeError, struct.error):
        raise ValueError(f"{path} is truncated or is not a SentencePiece model") from None
    sections = dict(fields)
    if sections.get(_TRAINER, {}).get(_TRAINER_ALGORITHM) != _BPE:
        raise ValueError(f"{path} is not a SentencePiece model of the BPE kind; unigram is not supported")
    normalizer = sections.get(_NORMALIZER, {})
    if normalizer.get(_NORMALIZER_MAP) or normalizer.get(_NORMALIZER_SQUEEZES_SPACES, 1):
        raise ValueError(f"{path} normalizes its text or removes spaces from it, which is not supported")
    for index, piece in enumerate(pieces):
        table.put(index, *piece)
    prefix = normalizer.get(_NORMALIZER_DUMMY_PREFIX, 1)
    return {"model": "llama", "pre": "default", "add_space_prefix": bool(prefix)}


def _piece(fields: dict[int, Any], user_defined: int) -> tuple[str, int, float]:
    (score,) = struct.unpack("<f", fields.get(_PIECE_SCORE, bytes(4)))
    kind = fields.get(_PIECE_TYPE, TokenType.NORMAL)
    # GGUF's user-defined tokens are another thing: they keep their ▁, and a space is put after each.
    return fields[_PIECE_TEXT].decode(), user_defined if kind == TokenType.USER_DEFINED else kind, score


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    position = 0
    while position < len(data):
        tag, position = _varint(data, position)
        number, wire_type = divmod(tag, 8)
        if wire_type in (_VARINT, _SIZED):
            value, position = _varint(data, position)
        else:
            value = _FIXED_WIDTHS[wire_type]
        if wire_type == _VARINT:
            yield number, value
        else:
            yield number, data[position : position + value]
            position += value
    if position > len(data):
        raise IndexError(position)


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        byte = data[position + count]
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, position + count + 1
    raise IndexError(position)
