"""The table of architectures. A row says what each of a model's layers is made of."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from tljax.llm.model.attention import Attention
from tljax.llm.model.block import Block
from tljax.llm.model.delta_net import DeltaNet
from tljax.llm.model.feed_forward import DenseBesideExperts, Experts, FeedForward
from tljax.llm.model.rope import Rope

if TYPE_CHECKING:
    from tljax.llm.model.config import Config


class Architecture(NamedTuple):
    block: Callable[["Config", int], Block]
    rope_interleaved: bool = False
    settings: tuple[str, ...] = ()  # the groups of settings that its files may have, beyond the usual
    rope_factors: bool = False  # it may have rope_freqs.weight


def _attention(config: "Config", index: int) -> Attention:
    window = config.window if config.window and config.window.layers[index] else None
    dim = (window and window.head_dim) or config.head_dim
    rope = Rope(config.rope_dims or dim, config.rope_base, config.rope_interleaved)
    if window and window.rope_base:
        rope = replace(rope, base=window.rope_base, uses_factors=False)
    else:
        scaling = {"yarn": config.yarn, "long_rope": config.long_rope}
        rope = replace(rope, scale=config.rope_scale, magnitude=config.rope_magnitude, **scaling)  # type: ignore[arg-type]
    return Attention(
        heads=config.heads,
        kv_heads=config.layer_kv_heads[index] if config.layer_kv_heads else config.kv_heads,
        dim=dim,
        rope=rope,
        scale=config.attention_scale or dim**-0.5,
        window=window.size if window else 0,
        query_growth=config.query_growth,
    )


def _dense(config: "Config", index: int, activation: str = "silu") -> FeedForward:
    return FeedForward(
        config.layer_ffn_widths[index] if config.layer_ffn_widths else config.ffn_width, activation
    )


def _llama(config: "Config", index: int) -> Block:
    ffn = Experts(*config.experts) if config.experts else _dense(config, index)
    return Block(
        config.width, config.norm_eps, _attention(config, index), ffn, residual_scale=config.residual_scale
    )


def _smollm3(config: "Config", index: int) -> Block:
    block = _llama(config, index)
    return block if (index + 1) % 4 else replace(block, mixer=replace(_attention(config, index), rope=None))


def _qwen3(config: "Config", index: int) -> Block:
    return replace(_llama(config, index), mixer=replace(_attention(config, index), head_norms=True))


def _qwen35(config: "Config", index: int) -> Block:
    assert config.recurrence
    recurrent, *sizes = config.recurrence
    mixer = (
        DeltaNet(*sizes)
        if recurrent[index]
        else replace(_attention(config, index), head_norms=True, gated=True)
    )
    ffn = Experts(*config.experts, gates_shared=True) if config.experts else _dense(config, index)
    return Block(config.width, config.norm_eps, mixer, ffn, ffn_norm="post_attention_norm")


def _gemma3(config: "Config", index: int) -> Block:
    return replace(_qwen3(config, index), ffn=_dense(config, index, "gelu"), post_norms=True)


def _gemma4(config: "Config", index: int) -> Block:
    own = config.layers - config.shared_kv_layers
    slides = config.window.layers if config.window else (False,) * config.layers
    # A late layer reads the keys and values of the last layer of its kind that has its own.
    sources = {slides[i]: i for i in range(own)}
    mixer = replace(
        _attention(config, index),
        head_norms=True,
        value_norm=True,
        source=sources[slides[index]] if index >= own else None,
        is_source=sources.get(slides[index]) == index and slides[index] in slides[own:],
    )
    dense = _dense(config, index, "gelu")
    ffn = DenseBesideExperts(dense, Experts(*config.experts, activation="gelu")) if config.experts else dense
    return Block(
        config.width,
        config.norm_eps,
        mixer,
        ffn,
        post_norms=True,
        per_layer_width=config.per_layer_width,
        output_scale=True,
    )


ARCHITECTURES = {
    "llama": Architecture(_llama, True, ("window",), rope_factors=True),
    "mistral3": Architecture(_llama, True, ("window", "query growth"), rope_factors=True),
    "smollm3": Architecture(_smollm3, True, ("window", "rope pattern")),
    "granite": Architecture(_llama, True, ("scales",), rope_factors=True),
    "granitemoe": Architecture(_llama, True, ("scales", "experts"), rope_factors=True),
    "phi3": Architecture(_llama, False, ("long rope", "window")),
    "qwen2": Architecture(_llama, False, ("window",)),
    "qwen3": Architecture(_qwen3, False, ("window",)),
    "qwen3vl": Architecture(_qwen3, False, ("image rope",)),
    "qwen3moe": Architecture(_qwen3, False, ("window", "experts")),
    "qwen35": Architecture(_qwen35, False, ("image rope", "recurrence")),
    "qwen35moe": Architecture(_qwen35, False, ("image rope", "recurrence", "experts")),
    "gemma3": Architecture(_gemma3, False, ("gemma3",)),
    "gemma4": Architecture(_gemma4, False, ("gemma4", "experts"), rope_factors=True),
}
