"""The log-likelihood of continuations after their contexts."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tljax.llm.decoding import DAMAGED, Decoder, own_devices
from tljax.llm.evaluation.prefixes import BATCH_SIZES, Batch, Ids, plans
from tljax.llm.model.forward import ENCODER, Model, logits_of, without_layers
from tljax.llm.model.mesh import replicated
from tljax.llm.text import Tokenizer
from tljax.llm.text.messages import check_text
from tljax.llm.text.template import shared_length
from tljax.ops import kv_cache

Text = str | Sequence[int]


class Request(NamedTuple):
    context: Ids  # at least one token
    continuation: Ids


class Score(NamedTuple):
    log_prob: float
    is_greedy: bool  # whether the model ranks each of the tokens first


def loglikelihood(model: Model, tokenizer: Tokenizer, pairs: Iterable[tuple[Text, Text]]) -> np.ndarray:
    """The log-probability [pairs] of each continuation after its context, summed over its tokens.

    A pair is two texts, in which control tokens count as such, or two lists of token ids. Texts are encoded
    together, after BOS if the model uses one. The white space at a context's end, and a token that spans
    the boundary, belong to the continuation. An empty context is BOS, or else EOS, and an empty continuation
    scores 0. A pair that is longer than the model's context is refused.

    A context that pairs share is read once, and so is a long start that contexts share.
    """
    encoder, requests, context = PairEncoder(tokenizer), [], model.config.context_length
    for number, pair in enumerate(pairs, 1):
        try:
            requests.append(request := _request(encoder, pair, model.config.vocab_size))
        except (TypeError, ValueError) as error:
            raise type(error)(f"pair {number:,}: {error}") from None
        if (length := sum(map(len, request))) - 1 > context:
            raise ValueError(
                f"pair {number:,} is {length:,} tokens long, past the model's context of {context:,}: "
                "shorten its context, or score the continuation in parts"
            )
    return np.array([score.log_prob for score in score_all(model, requests)], np.float64)


def _request(encoder: "PairEncoder", pair: Any, vocab_size: int) -> Request:
    if isinstance(pair, str | dict) or not hasattr(pair, "__len__") or len(pair) != 2:
        raise TypeError(f"expected a context and a continuation, got {pair!r:.60}")
    if all(isinstance(side, str) for side in pair):
        return encoder.encode(*pair)
    try:
        sides = [side.tolist() if hasattr(side, "tolist") else side for side in pair]
        context, continuation = (tuple(t for t in map(operator.index, side) if t >= 0) for side in sides)
    except TypeError:
        raise TypeError(f"expected two texts or two lists of token ids, got {pair!r:.60}") from None
    if (highest := max(context + continuation, default=0)) >= vocab_size:
        raise ValueError(f"the token id {highest:,} is outside the vocabulary of {vocab_size:,}")
    return Request(context or (encoder.start,), continuation)


class PairEncoder:
    """Texts as requests. Pairs with one context share its ids."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._context_ids = tokenizer, functools.cache(self.ids)

    @property
    def start(self) -> int:
        """The token that stands for an empty context."""
        for token in (self._tokenizer.bos_id, self._tokenizer.eos_id):
            if token is not None:
                return token
        raise ValueError("the context is empty, and this model has neither BOS nor EOS to start from")

    def ids(self, text: str) -> Ids:
        return tuple(self._tokenizer.encode(text, special=True, eos=False))

    def encode(self, context: str, continuation: str, as_lm_eval: bool = False) -> Request:
        """Where a token spans the boundary, lm-eval keeps the context's own tokens and drops that one."""
        given = self._context_ids(check_text(context, "the context").rstrip())
        if not check_text(continuation, "the continuation"):
            return Request(given or (self.start,), ())
        whole = self.ids(context + continuation)
        if not given:
            return Request((self.start,), whole[whole[:1] == (self.start,) :])
        if whole[: len(given)] == given or (as_lm_eval and len(whole) > len(given)):
            return Request(given, whole[len(given) :])
        split = shared_length(given, whole)
        return Request(whole[:split] or (self.start,), whole[split:])


def score_all(
    model: Model, requests: Sequence[Request], progress: Callable[[int], object] = lambda count: None
) -> list[Score]:
    """The score of each request, all of which fit the context. `progress` counts distinct ones."""
    if not model.config.causal:
        raise ValueError(ENCODER.format(model.config.architecture))
    totals = {request: _Total() for request in requests}
    # With LongRoPE, a context is read in another way if its continuation makes the text long.
    rope = model.config.long_rope
    short: dict[Ids, dict[Ids, _Total]] = {}
    long: dict[Ids, dict[Ids, _Total]] = {}
    for (context, continuation), total in totals.items():
        if continuation:
            is_long = rope and len(context) + len(continuation) > rope.original_context
            (long if is_long else short).setdefault(context, {})[continuation] = total
    for by_context, planned in ((short, 0), (long, model.config.context_length)):
        for batches in plans(by_context):
            head = _Head(first := Decoder(model, planned=planned))
            for decoder, batch in _after_prefixes(first, batches):
                sums = [
                    list(map(by_context[row.context].__getitem__, row.continuations)) for row in batch.rows
                ]
                for row, turn, token, features in _scored_features(decoder, batch):
                    head.add(features, token, sums[row][turn])
                progress(sum(map(len, sums)))
            head.flush()
    return [Score(total.log_prob, total.is_greedy) for total in map(totals.__getitem__, requests)]


def _after_prefixes(first: Decoder, batches: list[Batch]) -> Iterator[tuple[Decoder, Batch]]:
    """Each batch, with a decoder whose rows hold its prefix. `first` has one row, and reads the prefixes."""
    first.make_room(max(len(batch.prefix) for batch in batches))  # Growing would lose the mark.
    first.prefill([batches[0].prefix[: shared_length(batches[0].prefix, batches[-1].prefix)]])
    first.mark()
    decoder = None
    for batch in batches:
        size, prefix = next(size for size in BATCH_SIZES if size >= len(batch.rows)), list(batch.prefix)
        if prefix != first.tokens[0]:
            decoder = None
            first.rewind(shared_length(first.tokens[0], prefix))
            first.prefill([prefix[len(first.tokens[0]) :]])
        if decoder is None or len(decoder.tokens) != size or decoder.overwritten_layers():
            decoder = first.forked([0] * size)
        decoder.rewind(len(prefix))
        yield decoder, batch


def _scored_features(decoder: Decoder, batch: Batch) -> Iterator[tuple[int, int, int, np.ndarray]]:
    """For each token of each continuation: its row, its turn there, the token, and what predicts it."""
    rows = batch.rows
    decoder.make_room(max(row.length for row in rows))
    rests = [row.context[len(batch.prefix) :] for row in rows]
    for at, _, features in _features(decoder, rests, [len(rest) - 1 for rest in rests]):
        yield from ((at, turn, own[0], features) for turn, own in enumerate(rows[at].continuations))
    turns = max(sum(len(own) > 1 for own in row.continuations) for row in rows)
    if turns > 1:
        decoder.mark()
    for turn in range(turns):
        if turn:
            decoder.return_to_mark()
        taken = [row.continuations[turn] if turn < len(row.continuations) else () for row in rows]
        for at, place, features in _features(decoder, [own[:-1] for own in taken], [0] * len(rows)):
            yield at, turn, taken[at][place + 1], features


def _features(decoder: Decoder, texts: list[Ids], firsts: list[int]) -> Iterator[tuple[int, int, np.ndarray]]:
    """Reads a text into each row. Gives the row, place and features of the tokens from `firsts` on."""
    start = 0
    for chunk in decoder.read([*texts, *[()] * (len(decoder.tokens) - len(texts))]):
        end = start + chunk.shape[1]
        spans = zip(firsts, map(len, texts), strict=True)
        if any(wanted := [range(max(first, start), min(length, end)) for first, length in spans]):
            with own_devices(decoder.model.mesh):
                features = np.asarray(replicated(chunk, decoder.model.mesh))
            for row, places in enumerate(wanted):
                yield from ((row, place, features[row, place - start]) for place in places)
        start = end


class _Total:
    log_prob, is_greedy = 0.0, True


class _Head:
    """Collects the features that predict a token, so that the head runs on full blocks of those alone."""

    def __init__(self, decoder: Decoder) -> None:
        self._model, self._size = without_layers(decoder.model), kv_cache.chunk_size(1, 1, decoder.device)
        self._start_block()

    def add(self, features: np.ndarray, token: int, total: _Total) -> None:
        self._features[len(self._totals)], self._tokens[len(self._totals)] = features, token
        self._totals.append(total)
        if len(self._totals) == self._size:
            self.flush()

    def flush(self) -> None:
        if not self._totals:
            return
        with own_devices(self._model.mesh):
            results = [np.asarray(x).tolist() for x in _ranked(self._model, self._features, self._tokens)]
        for total, log_prob, is_greedy in zip(self._totals, *results, strict=False):
            if np.isnan(log_prob):
                raise ValueError(DAMAGED)
            total.log_prob += log_prob
            total.is_greedy &= is_greedy
        self._start_block()

    def _start_block(self) -> None:
        self._features = np.zeros((self._size, self._model.config.width), np.float32)
        self._tokens = np.zeros(self._size, np.int32)
        self._totals: list[_Total] = []


@jax.jit
def _ranked(model: Model, features: Array, tokens: Array) -> tuple[Array, Array]:
    """Each token's log-probability, and whether no other token has a higher one."""
    logits = logits_of(model, features)
    chosen, peak = jnp.take_along_axis(logits, tokens[:, None], -1)[:, 0], logits.max(-1)
    log_probs = chosen - peak - jnp.log(jnp.exp(logits - peak[:, None]).sum(-1))
    return replicated((log_probs, chosen == peak), model.mesh)
