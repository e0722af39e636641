"""Perplexity, by llama-perplexity's method and through the code that generates."""

import functools
import math
import sys
from array import array
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np
from jax import Array

from tljax import ops
from tljax.llm.decoding import Decoder
from tljax.llm.generation import DAMAGED
from tljax.llm.model.config import Config
from tljax.llm.model.forward import mode_of
from tljax.llm.model.linear import Mode
from tljax.llm.model.low_rank import Adapter
from tljax.llm.model.transformer import Model
from tljax.llm.text import Tokenizer
from tljax.llm.text.messages import check_text
from tljax.llm.text.tokenizer import ids_in_parts

_PART = 1 << 16  # characters that are encoded at once


def perplexity(
    model: Model,
    tokenizer: Tokenizer,
    text: str,
    context: int = 512,
    *,
    adapter: Adapter | None = None,
    chunks: int | None = None,
) -> float:
    """Cut `text` into at most `chunks` windows of `context` tokens, and score the second half of each."""
    windows = cut_windows(model.config, tokenizer, text, context, chunks)
    *_, last = running_perplexity(model.with_adapter(adapter), windows)
    return last


def cut_windows(
    config: Config, tokenizer: Tokenizer, text: str, context: int, most: int | None
) -> np.ndarray:
    """Token ids [windows, context]. Each window starts with BOS where the model uses one."""
    if not 4 <= context <= config.context_length:
        raise ValueError(
            f"the context must be from 4 to the model's {config.context_length:,}, got {context:,}"
        )
    if most is not None and most < 1:
        raise ValueError(f"chunks must be at least 1, got {most}")
    end, ids = len(check_text(text, "the text")) - text.endswith("\n"), array("i")
    for part in ids_in_parts(tokenizer, (text[i : min(i + _PART, end)] for i in range(0, end, _PART))):
        ids.extend(part)
        if most is not None and len(ids) >= most * context:
            break
    if len(ids) < context:
        raise ValueError(
            f"the text is {len(ids):,} tokens long, less than one context of {context:,}: "
            "give a longer text or a smaller context"
        )
    windows = np.frombuffer(ids, np.int32, len(ids) - len(ids) % context).reshape(-1, context)[:most]
    if tokenizer.adds_bos and tokenizer.bos_id is not None:
        windows[:, 0] = tokenizer.bos_id
    return windows


def running_perplexity(model: Model, windows: np.ndarray) -> Iterator[float]:
    """The perplexity so far, after each window."""
    decoder, context = Decoder(model), windows.shape[1]
    head, total, count = replace(model, layers=(), hooks={}), 0.0, 0
    for window in windows:
        labels = np.where(np.arange(context - 1) >= context // 2, window[1:], -1)
        decoder.rewind(0)
        decoder.make_room(context)
        for hidden in decoder.read([window[:-1].tolist()]):
            wanted, labels = np.split(labels, [hidden.shape[1]])
            wanted = np.pad(wanted, (0, hidden.shape[1] - len(wanted)), constant_values=-1)
            if scored := int((wanted >= 0).sum()):
                total += scored * float(_mean_loss(mode_of(model), head, hidden, wanted))
                count += scored
        if math.isnan(total):
            raise ValueError(DAMAGED)
        yield math.exp(total / count) if total / count < math.log(sys.float_info.max) else math.inf


@functools.partial(jax.jit, static_argnums=0)
def _mean_loss(_: Mode, model: Model, hidden: Array, labels: Array) -> Array:
    return ops.cross_entropy(model.logits(hidden[0]), labels)
