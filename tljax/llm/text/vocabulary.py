"""What a file says about its tokens: which are special, how to find those in text, and how to sample."""

import re
import warnings
from collections.abc import Callable, Container
from dataclasses import replace

import numpy as np

from tljax.llm.files import ModelFile
from tljax.llm.files.token_table import PHI3_KEEP_SPACE, PHI3_NAME, STOP_TEXTS, TokenType, looks_like_control
from tljax.llm.text.pretokenizers import PRE_TOKENIZERS
from tljax.llm.text.stream import Generated

PREFIX = "tokenizer.ggml."
# Where a file names none. The key of the separator is misspelled in every GGUF.
_USUAL_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
}
_WORDPIECE_ONLY = ("normalizer.lowercase", "normalizer.strip_accents")
# Files often leave a token's role unsaid, so llama.cpp knows some tokens by their text.
# Fill-in-the-middle tokens, by the keys that would name them. Where one does, the texts mean nothing.
_INFILL_MARKERS = {
    "fim_pre prefix": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> "
    "<|prefix|>",
    "fim_suf suffix": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> "
    "<|suffix|>",
    "fim_mid middle": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> "
    "<|middle|>",
}
_INFILL_STOPS = {
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
STOP_ROLES = ("eos", "eot", "eom", *_INFILL_STOPS)


class Vocabulary:
    def __init__(self, file: ModelFile) -> None:
        self.model = file.setting(PREFIX + "model", str, "none")
        self.pre = "gemma4" if self.model == "gemma4" else file.setting(PREFIX + "pre", str, "default")
        rule = PRE_TOKENIZERS.get(self.pre) if self.model != "llama" else None
        if self.model == "bert" or (rule and rule.needs_bos):
            file = replace(file, metadata=file.metadata | {PREFIX + "add_bos_token": True})
        self.file = file
        self.tokens = self.strings("tokens") if PREFIX + "tokens" in file.metadata else []
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        for name in ("remove_extra_whitespaces", *_WORDPIECE_ONLY * (self.model != "bert")):
            if file.setting(PREFIX + name, bool, False):
                raise ValueError(f"{file.path}: the setting {PREFIX}{name} is not supported")
        self.bos_id, self.eos_id, self.unknown_id = map(self._named, ("bos", "eos", "unknown"))
        # What ends a text that is embedded, and whether the model is made for that.
        self.closing_id = self.eos_id if file.setting(PREFIX + "add_eos_token", bool, False) else None
        self.closing_id = self._named("seperator") if self.model == "bert" else self.closing_id
        pooling = file.setting("general.architecture", str, "") + ".pooling_type"
        self.embeds = self.model == "bert" or bool(np.any(file.metadata.get(pooling)))
        types = self.per_token("token_type", TokenType.NORMAL).astype(np.int64)
        stops = [*stop_texts(self._is_named), *(rule.stop_texts if rule else ())]
        unmarked = filter(looks_like_control, self._texts(types == TokenType.USER_DEFINED))
        types[self._ids_of(*stops, *infill_texts(self._is_named), *unmarked)] = TokenType.CONTROL
        if self.model == "llama" and file.setting("general.architecture", str, "") == "gemma3":
            # Google's and Ollama's files leave both unsaid, which would change every chat's ids.
            types[self._ids_of("<start_of_turn>")] = TokenType.CONTROL
            if "<start_of_turn>" in self.ids:
                self.file = replace(file, metadata={PREFIX + "add_space_prefix": False} | file.metadata)
        stop_ids = {*self._ids_of(*stops), *map(self._named, STOP_ROLES)}
        if end_is_inside_turns(self.ids):
            stop_ids.discard(self.ids.get("<|end|>"))
        if closing_s_is_html(self.ids):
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
        default = _USUAL_IDS.get(self.model, {}).get(role, -1)
        # Converters write "none" as -1 or 2**32 - 1, and llama.cpp then keeps its default.
        candidates = (self.file.setting(f"{PREFIX}{role}_token_id", int, default), default)
        return next((index for index in candidates if 0 <= index < len(self.tokens)), None)


# Put before a character, it stops a control token from starting there. No valid text has a lone surrogate.
SHIELD = "\ud800"
_WHITE_SPACE = re.compile(r"\s*", re.ASCII)


class Specials:
    """Finds special tokens in text, and keeps a message's text from spelling one."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = vocabulary.ids
        self._control = frozenset(vocabulary.control)
        # Looking up slices by length loads much faster than a pattern of a thousand alternatives compiles.
        self._texts = frozenset(vocabulary.control + vocabulary.user_defined)
        self._lengths = sorted({len(text) for text in self._texts}, reverse=True)
        self._starts = re.compile("|".join({re.escape(text[0]) for text in self._texts}) or "(?!)")
        self._control_starts = {text[0] for text in self._control}
        self._stripping = vocabulary.stripping_texts()

    def split(self, text: str, control: bool) -> list[str | int]:
        """Runs of plain text, and the ids of the special tokens between them, longest match first.

        User-defined tokens always match, as in llama.cpp; control tokens only when asked.
        """
        parts: list[str | int] = []
        done = 0
        for match in self._starts.finditer(text):
            at = match.start()
            if at >= done and (found := self._at(text, at, control and text[at - 1 : at] != SHIELD)):
                parts += [text[done:at].replace(SHIELD, ""), self._ids[found]]
                done = at + len(found)
                if found in self._stripping and (space := _WHITE_SPACE.match(text, done)):
                    done = space.end()
        parts.append(text[done:].replace(SHIELD, ""))
        return [part for part in parts if part != ""]

    def shield(self, text: str) -> str:
        """Mark every place where a control token could start, whatever a template cuts out or adds after it.

        User-defined tokens such as <think> are left bare, because templates look for them.
        """

        def marked(match: re.Match[str]) -> str:
            if isinstance(text, Generated) and match.start() in text.controls:
                return match[0]
            found = self._at(text, match.start(), control=True)
            bare = match[0] not in self._control_starts or (found is not None and found not in self._control)
            return match[0] if bare else SHIELD + match[0]

        return self._starts.sub(marked, text)

    def _at(self, text: str, at: int, control: bool) -> str | None:
        for length in self._lengths:
            candidate = text[at : at + length]
            if candidate in self._texts and (control or candidate not in self._control):
                return candidate
        return None


_SAMPLING = "general.sampling."
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"
_SAMPLING_NAMES: dict[str, tuple[str, type]] = {
    "temp": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repeat_penalty", float),
    "penalty_last_n": ("repeat_last_n", int),
}
# Each switches on a part of llama.cpp's sampler that tljax lacks.
_UNSUPPORTED_SAMPLING = ("mirostat", "xtc_probability", "sequence")


def sampling_settings(file: ModelFile) -> dict[str, float]:
    """Those that the file recommends, by their names in `generate`."""
    if ignored := [
        _SAMPLING + key for key in _UNSUPPORTED_SAMPLING if np.any(file.metadata.get(_SAMPLING + key))
    ]:
        warnings.warn(f"{file.path} sets {', '.join(ignored)}, which tljax does not apply", stacklevel=4)
    settings: dict[str, float] = {
        name: file.setting(_SAMPLING + key, kind)
        for key, (name, kind) in _SAMPLING_NAMES.items()
        if _SAMPLING + key in file.metadata
    }
    if "top_k" in settings:  # llama.cpp takes any that is not positive as no limit.
        settings["top_k"] = max(settings["top_k"], 0)
    return settings


def suppressed_ids(file: ModelFile, vocab_size: int) -> frozenset[int]:
    ids = np.asarray(file.metadata.get(_SUPPRESSED, ()))
    if ids.size and (ids.ndim != 1 or ids.dtype.kind not in "iu"):
        raise ValueError(f"{file.path}: {_SUPPRESSED} should be an array of token ids")
    return frozenset(index for index in ids.tolist() if 0 <= index < vocab_size)


def stop_texts(is_named: Callable[[str], bool]) -> list[str]:
    """The texts that end generation. `is_named` tells whether the file has a key for a role."""
    return [*STOP_TEXTS, *_unnamed(_INFILL_STOPS, is_named)]


def infill_texts(is_named: Callable[[str], bool]) -> list[str]:
    """The texts that are control tokens, but do not end generation."""
    return _unnamed(_INFILL_MARKERS, is_named)


def end_is_inside_turns(tokens: Container[str]) -> bool:
    """In gpt-oss and Solar, `<|end|>` closes a message, of which a turn has several."""
    calls = "<|call|>" in tokens or "<|calls|>" in tokens
    return calls and ("<|return|>" in tokens or "<|flush|>" in tokens)


def closing_s_is_html(tokens: Container[str]) -> bool:
    """In Gemma 4 and Beam, `</s>` is ordinary text."""
    return "<|tool_response>" in tokens or '<rfl:parameter name="' in tokens


def _unnamed(table: dict[str, str], is_named: Callable[[str], bool]) -> list[str]:
    unnamed = [texts for roles, texts in table.items() if not any(map(is_named, roles.split()))]
    return " ".join(unnamed).split()
