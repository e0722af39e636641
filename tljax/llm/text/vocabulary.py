"""A file's tokens, and which of them are special."""

import numpy as np

from tljax.llm.files import ModelFile
from tljax.llm.files.model_file import shown
from tljax.llm.files.token_table import STOP_TEXTS, TokenType, looks_like_control

PREFIX = "tokenizer.ggml."
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SWITCHED_OFF = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")


class Vocabulary:
    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.model = file.setting(PREFIX + "model", str, "none")
        self.tokens = self.strings("tokens") if PREFIX + "tokens" in file.metadata else []
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        for name in _SWITCHED_OFF:
            if file.setting(PREFIX + name, bool, False):
                raise ValueError(f"{file.path}: the setting {PREFIX}{name} is not supported")
        self.bos_id, self.eos_id, self.unknown_id = map(self._named, ("bos", "eos", "unknown"))
        stops = {self.eos_id, self._named("eot"), self._named("eom"), *map(self.ids.get, STOP_TEXTS)}
        self.stop_ids = frozenset(index for index in stops if index is not None)
        types = self.per_token("token_type", TokenType.NORMAL).astype(np.int64)
        unmarked = filter(looks_like_control, self._texts(types == TokenType.USER_DEFINED))
        types[[self.ids[text] for text in (*STOP_TEXTS, *unmarked) if text in self.ids]] = TokenType.CONTROL
        self.types: list[int] = types.tolist()
        self.control = self._texts(np.isin(types, (TokenType.CONTROL, TokenType.UNKNOWN)))
        self.user_defined = self._texts(types == TokenType.USER_DEFINED)

    def strings(self, name: str) -> list[str]:
        values = self.file.metadata.get(PREFIX + name)
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise ValueError(f"{self.file.path}: {PREFIX}{name} is missing or is not an array of strings")
        return values

    def per_token(self, name: str, default: float) -> np.ndarray:
        values = np.asarray(self.file.metadata.get(PREFIX + name, np.full(len(self.tokens), default)))
        if values.dtype.kind not in "iuf" or values.ndim != 1 or len(values) < len(self.tokens):
            raise ValueError(f"{self.file.path}: {PREFIX}{name} should hold a number for each token")
        return values[: len(self.tokens)]

    def _texts(self, chosen: np.ndarray) -> list[str]:
        return [self.tokens[index] for index in np.flatnonzero(chosen) if self.tokens[index]]

    def _named(self, role: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.model == "llama" else -1
        # Converters write "none" as -1 or 2**32 - 1, and llama.cpp then keeps its default.
        candidates = (self.file.setting(f"{PREFIX}{role}_token_id", int, default), default)
        return next((index for index in candidates if 0 <= index < len(self.tokens)), None)

    def unsupported(self, what: str, name: str, supported: str) -> ValueError:
        return ValueError(
            f"{self.file.path}: the {what} {shown(name)} is not supported; the supported ones are {supported}"
        )
