"""A back end for lm-evaluation-harness, which comes with the `harness` extra."""

import hashlib
import itertools
import json
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tljax._extras import require
from tljax.llm.evaluation.likelihood import PairEncoder, Request, Score, score_all
from tljax.llm.generation import generate
from tljax.llm.model.forward import Model
from tljax.llm.text import Tokenizer
from tljax.llm.text.stream import Generated

if TYPE_CHECKING:
    from lm_eval.api.model import LM
else:
    LM = require("lm_eval.api.model", "harness").LM

_BATCH_ROWS = 16
_BATCH_TOKENS = 32_768  # A batch of long prompts has fewer rows, so that its KV cache stays small.
_BLOCK_TOKENS = 1 << 20  # of requests that are scored before their results go to lm-eval's cache
_USUAL_TOKENS = 256  # to generate, as in lm-eval's own back ends
# A task's settings, by their names in `generate`.
_SETTINGS = {"top_p": "top_p", "top_k": "top_k", "min_p": "min_p", "repetition_penalty": "repeat_penalty"}
_PLAIN = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repeat_penalty": 1.0, "repeat_last_n": -1}
_END = "\ue000"  # a private character, which marks the end of an unfinished message


class Harness(LM):
    """A model as an `lm_eval.api.model.LM`, with its adapters, hooks, precision and mesh.

    Requests are encoded, cut and scored as by lm-eval's `hf` back end.

    Args:
        max_length: the tokens that the model sees at once, by default its context. A longer request loses
            the start of its context, with a warning.
        variables: for the chat template, as in `{"enable_thinking": False}`.
        seed: for tasks that sample.
        progress: show a bar on standard error.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        *,
        max_length: int | None = None,
        variables: Mapping[str, Any] | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        super().__init__()
        context = model.config.context_length
        self.max_length = context if max_length is None else operator.index(max_length)
        if not 1 <= self.max_length <= context:
            raise ValueError(f"`max_length` should be from 1 to the model's {context:,}, got {max_length:,}")
        self.model, self.tokenizer, self._variables = model, tokenizer, variables
        self._random, self._progress = np.random.default_rng(seed), progress

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        encoder = PairEncoder(self.tokenizer)
        pairs = [encoder.encode(own.args[0], own.args[1], as_lm_eval=True) for own in requests]
        if (longest := max((len(pair.continuation) for pair in pairs), default=0)) > self.max_length:
            raise ValueError(
                f"a continuation of {longest:,} tokens does not fit the `max_length` of {self.max_length:,}"
            )
        contexts = self._cut([(context, self.max_length + 1 - len(rest)) for context, rest in pairs])
        parts = [[Request(context, pair.continuation)] for context, pair in zip(contexts, pairs, strict=True)]
        return self._scored("loglikelihood", requests, parts, lambda scores: tuple(scores[0]))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        encoder, utils = PairEncoder(self.tokenizer), require("lm_eval.utils", "harness")

        def windows(text: str) -> list[Request]:
            each = utils.get_rolling_token_windows(list(encoder.ids(text)), encoder.start, self.max_length, 1)
            return [Request(*map(tuple, utils.make_disjoint_window(window))) for window in each]

        def total(scores: list[Score]) -> float:
            return float(sum(score.log_prob for score in scores))

        parts = [windows(*request.args) for request in requests]
        return self._scored("loglikelihood_rolling", requests, parts, total)

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        encoder, settings = PairEncoder(self.tokenizer), [self._settings(own.args[1]) for own in requests]
        ids = (encoder.ids(request.args[0]) or (encoder.start,) for request in requests)
        prompts = self._cut(
            [(own, self.max_length - how["max_tokens"]) for own, how in zip(ids, settings, strict=True)]
        )
        alike: dict[str, list[int]] = {}
        for at in sorted(range(len(requests)), key=lambda at: -len(prompts[at])):
            alike.setdefault(repr(settings[at]), []).append(at)
        answers = [""] * len(requests)
        with self._bar(len(requests)) as bar:
            for waiting in alike.values():
                while waiting:
                    how, rows = settings[waiting[0]], _BATCH_ROWS
                    while rows > 1 and rows * (len(prompts[waiting[0]]) + how["max_tokens"]) > _BATCH_TOKENS:
                        rows //= 2
                    batch, waiting = waiting[:rows], waiting[rows:]
                    seed, given = int(self._random.integers(2**32)), [prompts[at] for at in batch]
                    texts = generate(self.model, self.tokenizer, given, seed=seed, **how)
                    for at, text in zip(batch, texts, strict=True):
                        answers[at] = self._without_controls(text)
                        if not how["temp"]:
                            self.cache_hook.add_partial("generate_until", requests[at].args, answers[at])
                    bar.update(len(batch))
        return answers

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without a generation prompt, the text stops inside the last message, for the model to continue."""
        if add_generation_prompt:
            return self.tokenizer.render_chat(chat_history, variables=self._variables)
        *earlier, last = chat_history
        marked = [*earlier, last | {"content": f"{last['content']}{_END} "}]
        whole = self.tokenizer.render_chat(marked, False, variables=self._variables)
        text, found, rest = whole.rpartition(_END)
        if not found:
            raise ValueError("the chat template leaves out the last message, so it cannot be continued")
        return text if rest.startswith(" ") else text.rstrip()  # Some templates trim each message.

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ValueError(
                f"a chat template cannot be chosen by name, such as {chat_template!r}: pass True"
            )
        return self.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """lm-eval keeps prompts under this name, so it covers all that decides a chat's text."""
        ends = [token for token in (self.tokenizer.bos_id, self.tokenizer.eos_id) if token is not None]
        parts = self.tokenizer.chat_template, self.tokenizer.decode(ends, special=True), self._variables
        return "tljax-" + hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """For the record of a run."""
        return {"tljax_model": repr(self.model), "max_length": self.max_length}

    def _settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A task's `generation_kwargs`, as arguments of `generate`."""
        left = dict(
            require("lm_eval.models.utils", "harness").normalize_gen_kwargs(dict(given), _USUAL_TOKENS)
        )
        most, stop, temp = left.pop("max_gen_toks"), left.pop("until"), left.pop("temperature", 1.0)
        temp *= left.pop("do_sample")
        if unknown := [
            key for key, value in left.items() if key not in _SETTINGS and (key, value) != ("num_beams", 1)
        ]:
            raise ValueError(f"the task's generation setting {unknown[0]!r} is not supported")
        if most >= self.max_length:
            raise ValueError(
                f"the task generates up to {most:,} tokens, which leaves no room in the `max_length` of "
                f"{self.max_length:,}: lower its max_gen_toks"
            )
        named = {name: left[key] for key, name in _SETTINGS.items() if left.get(key) is not None}
        return _PLAIN | named | {"max_tokens": most, "stop": list(filter(None, stop)), "temp": temp}

    def _cut(self, contexts: Sequence[tuple[tuple[int, ...], int]]) -> list[tuple[int, ...]]:
        """The end of each context, given with the room that it has."""
        if count := sum(len(ids) > room for ids, room in contexts):
            warnings.warn(
                f"{count:,} of {len(contexts):,} requests are longer than {self.max_length:,} tokens, "
                "and lose the start of their context: use fewer examples in the prompt",
                stacklevel=3,
            )
        return [ids[-room:] for ids, room in contexts]

    def _scored(
        self,
        kind: str,
        requests: Sequence[Any],
        parts: list[list[Request]],
        join: Callable[[list[Score]], Any],
    ) -> list[Any]:
        """Each request's result, from the scores of its parts. Sorting keeps shared contexts in one block."""
        results: list[Any] = [None] * len(requests)
        order = sorted(range(len(parts)), key=parts.__getitem__)
        tokens = itertools.accumulate(sum(len(a) + len(b) for a, b in parts[at]) for at in order)
        block_of = {at: count // _BLOCK_TOKENS for at, count in zip(order, tokens, strict=True)}
        with self._bar(sum(map(len, parts))) as bar:
            for block in [list(group) for _, group in itertools.groupby(order, block_of.get)]:
                scores = iter(score_all(self.model, [part for at in block for part in parts[at]], bar.update))
                for at in block:
                    results[at] = join([next(scores) for _ in parts[at]])
                    self.cache_hook.add_partial(kind, requests[at].args, results[at])
        return results

    def _without_controls(self, text: str) -> str:
        """Tasks expect an answer to be decoded without its control tokens."""
        for start in sorted(text.controls if isinstance(text, Generated) else (), reverse=True):
            token = self.tokenizer.encode(text[start:], special=True, bos=False, eos=False)[:1]
            text = text[:start] + text[start:].removeprefix(self.tokenizer.decode(token, special=True))
        return str(text)

    def _bar(self, total: int) -> Any:
        return require("tqdm").tqdm(total=total, unit="request", leave=False, disable=not self._progress)
