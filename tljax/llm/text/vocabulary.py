"""A file's tokens, and which of them are special."""

from dataclasses import replace

import numpy as np

from tljax.llm.files import ModelFile
from tljax.llm.files.token_table import PHI3_KEEP_SPACE, PHI3_NAME, TokenType, looks_like_control
from tljax.llm.text import roles
from tljax.llm.text.pretokenizers import PRE_TOKENIZERS

PREFIX = "tokenizer.ggml."
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_SWITCHED_OFF = ("normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces")


class Vocabulary:
    def __init__(self, file: ModelFile) -> None:
        self.model = file.setting(PREFIX + "model", str, "none")
        self.pre = "gemma4" if self.model == "gemma4" else file.setting(PREFIX + "pre", str, "default")
        rule = PRE_TOKENIZERS.get(self.pre) if self.model != "llama" else None
        if rule and rule.needs_bos:
            file = replace(file, metadata=file.metadata | {PREFIX + "add_bos_token": True})
        self.file = file
        self.tokens = self.strings("tokens") if PREFIX + "tokens" in file.metadata else []
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        for name in _SWITCHED_OFF:
            if file.setting(PREFIX + name, bool, False):
                raise ValueError(f"{file.path}: the setting {PREFIX}{name} is not supported")
        self.bos_id, self.eos_id, self.unknown_id = map(self._named, ("bos", "eos", "unknown"))
        types = self.per_token("token_type", TokenType.NORMAL).astype(np.int64)
        stops = [*roles.stop_texts(self._is_named), *(rule.stop_texts if rule else ())]
        unmarked = filter(looks_like_control, self._texts(types == TokenType.USER_DEFINED))
        types[self._ids_of(*stops, *roles.infill_texts(self._is_named), *unmarked)] = TokenType.CONTROL
        if self.model == "llama" and file.setting("general.architecture", str, "") == "gemma3":
            # Google's and Ollama's files leave both unsaid, which would change every chat's ids.
            types[self._ids_of("<start_of_turn>")] = TokenType.CONTROL
            if "<start_of_turn>" in self.ids:
                self.file = replace(file, metadata={PREFIX + "add_space_prefix": False} | file.metadata)
        stop_ids = {*self._ids_of(*stops), *map(self._named, roles.STOP_ROLES)}
        if roles.end_is_inside_turns(self.ids):
            stop_ids.discard(self.ids.get("<|end|>"))
        if roles.closing_s_is_html(self.ids):
            stop_ids.discard(self.ids.get("</s>"))
            types[self._ids_of("</s>")] = TokenType.NORMAL
        self.stop_ids = frozenset(index for index in stop_ids if index is not None)
        self.types: list[int] = types.tolist()
        self.control = self._texts(np.isin(types, (TokenType.CONTROL, TokenType.UNKNOWN)))
        self.user_defined = self._texts(types == TokenType.USER_DEFINED)

    def stripping_texts(self) -> frozenset[str]:
        """The special tokens that swallow the white space after them, which GGUF has no key for."""
        if not PHI3_NAME.search(self.file.setting("general.name", str, "")):
            return frozenset()
        return frozenset(self.control + self.user_defined).difference(PHI3_KEEP_SPACE)

    def strings(self, name: str) -> list[str]:
        values = self.file.metadata.get(PREFIX + name)
        if not isinstance(values, list) or not set(map(type, values)) <= {str}:
            raise ValueError(f"{self.file.path}: {PREFIX}{name} is missing or is not an array of strings")
        return values

    def per_token(self, name: str, default: float) -> np.ndarray:
        values = np.asarray(self.file.metadata.get(PREFIX + name, np.full(len(self.tokens), default)))
        if values.dtype.kind not in "iuf" or values.ndim != 1 or len(values) < len(self.tokens):
            raise ValueError(f"{self.file.path}: {PREFIX}{name} should hold a number for each token")
        return values[: len(self.tokens)]

    def _texts(self, chosen: np.ndarray) -> list[str]:
        return [self.tokens[index] for index in np.flatnonzero(chosen) if self.tokens[index]]

    def _ids_of(self, *texts: str) -> list[int]:
        return [self.ids[text] for text in texts if text in self.ids]

    def _is_named(self, role: str) -> bool:
        return self._named(role) is not None

    def _named(self, role: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(role, -1) if self.model == "llama" else -1
        # Converters write "none" as -1 or 2**32 - 1, and llama.cpp then keeps its default.
        candidates = (self.file.setting(f"{PREFIX}{role}_token_id", int, default), default)
        return next((index for index in candidates if 0 <= index < len(self.tokens)), None)
