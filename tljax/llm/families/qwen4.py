"""Qwen 4's experimental form, as in Qwen3.8-Flash-Next.

It has Qwen 3.5's mixers and experts on several residual streams. An indexer chooses what attention sees,
and one layer reads hashed embeddings of the last few tokens.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from tljax import ops
from tljax.llm.families.checkpoint_config import RopeSettings, Written
from tljax.llm.families.family import mapped
from tljax.llm.families.gguf_keys import Changes, Keys
from tljax.llm.families.qwen import Qwen35MoE, rows_of, squeezed
from tljax.llm.files.disk import Joined
from tljax.llm.files.model_file import ModelFile, Tensor, shown
from tljax.llm.model.attention import Attention
from tljax.llm.model.block import Block, Slot, Slots, WiredBlock, matrices, norms
from tljax.llm.model.config import Config, Recurrence
from tljax.llm.model.context import Context, Fusions
from tljax.llm.model.delta_net import DeltaNet
from tljax.llm.model.ends import Ends
from tljax.llm.model.recurrent import history_after
from tljax.ops._arrays import with_rank
from tljax.ops._rows import row_dots, sum_in_order
from tljax.ops.chosen_attention import attend_to, chosen_keys, written
from tljax.ops.hashing import hashed
from tljax.ops.norms import rms_norm_by_row
from tljax.ops.rotary import rotate

_TABLE = "per_layer_token_embd"
_MOST_NGRAM, _MOST_NGRAM_HEADS = 8, 64  # as in llama.cpp
# The checkpoint's buffers that hold the hash's constants, and their keys.
_CONSTANTS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_offsets": "ple.head_offsets",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
}


class Streams(NamedTuple):
    """Hyper-connections: several residual streams lie side by side, and each part reads a blend of them."""

    count: int  # type: ignore[assignment]
    rank: int  # of the map that weighs the blend

    def read(self, ctx: Context, x: Array, prefix: str, writes: bool = True) -> tuple[Array, ...]:
        """The blend [..., width], and for a part that `writes`, its result's weight in each stream."""
        normed = self.norm(ctx, x, f"{prefix}_norm")
        stems = [f"{prefix}_down", *[f"{prefix}_inject"] * writes]
        low, *shares = ctx.linear(normed, *stems, fusions=self.fusions(prefix) if writes else None)
        gates = ops.sigmoid(ctx.linear(ops.silu(low / self.count), f"{prefix}_up")[0])
        blend = sum_in_order(self.apart(normed * gates), -2) / self.count
        return blend, *(2 * ops.sigmoid(own / self.count) for own in shares)

    def spread(self, y: Array, shares: Array) -> Array:
        """What y [..., width] adds to the streams, with the weights `shares` [..., count]."""
        return lax.collapse(y[..., None, :] * shares[..., None], -2)

    def norm(self, ctx: Context, x: Array, stem: str) -> Array:
        """Each stream by itself."""
        return ops.mul(lax.collapse(ctx.norm(self.apart(x), None), -2), ctx.weights[f"{stem}.weight"])

    def apart(self, x: Array) -> Array:
        return x.reshape(*x.shape[:-1], self.count, x.shape[-1] // self.count)

    def fusions(self, prefix: str) -> Fusions:
        return {f"{prefix}_down_inject": {f"{prefix}_down": self.rank, f"{prefix}_inject": self.count}}

    def slots(self, stream_width: int, prefix: str, writes: bool = True) -> Slots:
        shapes: Any = {f"{prefix}_down": (self.rank, stream_width), f"{prefix}_up": (stream_width, self.rank)}
        shapes |= {f"{prefix}_inject": (self.count, stream_width)} if writes else {}
        return norms(stream_width, f"{prefix}_norm") | matrices(**shapes)


class Indexer(NamedTuple):
    heads: int
    dim: int
    budget: int  # how many keys of whole blocks a token sees
    block_sizes: tuple[int, ...]  # by layer, with 0 where a token sees all keys


class Ngrams(NamedTuple):
    """Each head hashes the last 2 to `len(multipliers)` ids into its own range of one table's rows."""

    layer: int
    multipliers: tuple[int, ...]
    offsets: tuple[int, ...]  # by head, those of the shortest n-grams first
    sizes: tuple[int, ...]
    boundary: int  # the id that ends a text, and that stands for all before it
    table_shape: tuple[int, int]
    kernel_size: int

    def rows(self, ids: Array, earlier: Array) -> Array:
        """The rows [..., seq, heads] for `ids`, which follow the ids `earlier`. There -1 is none."""
        reach, seq = len(self.multipliers) - 1, ids.shape[-1]
        text = jnp.concatenate([earlier, ids], -1)
        runs, ended = [jnp.maximum(ids, 0)], jnp.zeros_like(ids, bool)
        for back in range(1, reach + 1):
            before = text[..., reach - back : reach - back + seq]
            ended |= (before < 0) | (before == self.boundary)
            runs.append(jnp.where(ended, self.boundary, before))
        groups = enumerate(np.reshape(self.sizes, (reach, -1)).tolist(), 2)
        rows = jnp.concatenate([hashed(runs[:n], self.multipliers[:n], sizes) for n, sizes in groups], -1)
        return rows + with_rank(jnp.array(self.offsets, jnp.int32), rows.ndim)


@dataclass(frozen=True)
class Qwen4Exp(Qwen35MoE):
    streams: Streams | None = None
    indexer: Indexer | None = None
    ngrams: Ngrams | None = None

    architecture = "qwen4exp"
    model_types = {"qwen4_exp_text": {"head_dim": 256, "output_gate_type": "silu"}}
    supported = {**Qwen35MoE.supported, "output_gate_type": ("sigmoid",), "indexer_kv_heads": (1,)}
    modules = Qwen35MoE.modules | {
        f"{module}.{part}": f"{prefix}_{stem}"
        for module, prefix in (
            ("attn_hyper_connection", "hc_attn"),
            ("mlp_hyper_connection", "hc_ffn"),
            ("hyper_connection_mixer", "output_hc"),
        )
        for part, stem in (
            ("hc_norm", "norm"),
            ("input_mix_weight_down", "down"),
            ("input_mix_weight_up", "up"),
            ("block_inject_weight", "inject"),
        )
    }
    modules |= {
        "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
        "self_attn.indexer.index_q_proj": "indexer.q_proj",
        "self_attn.indexer.index_k_proj": "indexer.k_proj",
        "self_attn.indexer.q_layernorm": "indexer.q_norm",
        "self_attn.indexer.k_layernorm": "indexer.k_norm",
        "ngram_embedding": _TABLE,
        "ple.key_proj": "ple_key",
        "ple.value_proj": "ple_value",
        "ple.norm_key": "ple_norm_key",
        "ple.norm_query": "ple_norm_query",
        "ple.norm_conv": "ple_norm_conv",
        "ple.conv1d": "ple_conv1d",
    }
    fused_modules = (*Qwen35MoE.fused_modules, "indexer.qk_proj")

    def block(self, config: Config, index: int) -> Block:
        assert self.streams
        mixer, ffn = self.mixer(config, index), self.feed_forward(config, index)
        return HyperBlock(mixer, ffn, norms=None, streams=self.streams)

    def attention(self, config: Config, index: int) -> Attention:
        assert self.indexer
        heads, dim, budget, sizes = self.indexer
        usual: Any = vars(super().attention(config, index)) | {"index_heads": heads, "index_dim": dim}
        if not sizes[index]:
            return AttentionWithIndexer(**usual)
        return SparseAttention(**usual, block_size=sizes[index], budget=budget)

    def delta_net(self, config: Config, index: int) -> DeltaNet:
        mixer = replace(super().delta_net(config, index), gate=ops.sigmoid)
        if self.ngrams is None or index != self.ngrams.layer:
            return mixer
        assert self.streams
        return DeltaNetWithNgrams(**vars(mixer), reader=NgramReader(self.ngrams, self.streams, config.width))

    def ends(self, config: Config) -> Ends:
        assert self.streams
        return HyperEnds(
            config.vocab_size, config.width, streams=self.streams, ngrams=self.ngrams, layers=config.layers
        )

    def read_keys(self, keys: Keys, config: Config) -> Changes:
        changes = super().read_keys(keys, config)
        streams = Streams(*(keys.positive(f"hyper_connection.{own}", int) for own in ("count", "low_rank")))
        if streams.count < 2:
            raise keys.invalid("hyper_connection.count", "should be at least 2")
        indexer, ngrams = _indexer(keys, config), _ngrams(keys, changes["recurrence"])
        return changes | {"family": replace(self, streams=streams, indexer=indexer, ngrams=ngrams)}

    def write_keys(self, config: ModelFile, rope: RopeSettings) -> Written:
        if isinstance(types := config.metadata.get("layer_types"), list):  # transformers renames them.
            types = ["full_attention" if kind == "indexed_attention" else kind for kind in types]
            config = replace(config, metadata=config.metadata | {"layer_types": types})
        keys = super().write_keys(config, rope)
        if not 0 < (size := config.setting("indexer_compress_ratio", int)) < 2**31:
            raise ValueError(f"{config.path}: indexer_compress_ratio should be positive, got {size}")
        keys |= {
            "hyper_connection.count": config.setting("hc_count", int, 4),
            "hyper_connection.low_rank": config.setting("hc_lowrank", int, 320),
            "attention.indexer.head_count": config.setting("indexer_n_heads", int),
            "attention.indexer.key_length": config.setting("indexer_head_dim", int),
            "attention.indexer.top_k": config.setting("indexer_budget", int),
            "attention.compress_ratios": np.int32(size) * ~keys["attention.recurrent_layers"],
        }
        return keys | _ngram_keys(config) if config.metadata.get("ple_layer_ids") else keys

    def regrouped(self, tensors: list[Tensor], config: ModelFile) -> tuple[list[Tensor], Written]:
        """The indexer's matrix is split, the n-grams' table is joined, and their constants become keys."""
        kept, shards, keys = [], {}, {}
        for tensor in tensors:
            own = tensor.name.rpartition(".ple_embedding.")[2]
            if own in _CONSTANTS and tensor.type == "I64":
                keys[_CONSTANTS[own]] = tensor.read().view("<u8")
            elif match := re.fullmatch(r"ngram_embedding(?:\.shard_(\d{1,9}))?\.weight", own):
                shards[int(match[1] or 0)] = tensor
            elif own.endswith(".index_qk_proj.weight") and len(tensor.shape) == 2:
                q, k = np.split(np.arange(tensor.shape[0]), [-config.setting("indexer_head_dim", int)])
                kept += [rows_of(tensor, "_qk_", "_q_", q), rows_of(tensor, "_qk_", "_k_", k)]
            else:
                kept.append(tensor)
        return [*kept, _table(shards, config)] if shards else kept, keys

    def convert(self, stem: str, tensor: Tensor, model: Config, config: ModelFile) -> Tensor:
        if stem.startswith("ple_norm"):
            return mapped(tensor, lambda w: w + 1)
        return squeezed(tensor) if stem == "ple_conv1d" else super().convert(stem, tensor, model, config)


def _indexer(keys: Keys, config: Config) -> Indexer:
    names, ratios = ("head_count", "key_length", "top_k"), "attention.compress_ratios"
    heads, dim, budget = (keys.positive(f"attention.indexer.{name}", int) for name in names)
    if keys.is_array(ratios):
        sizes = keys.by_layer(ratios, config.layers, least=0)
    else:
        sizes = (keys.optional(ratios, int),) * config.layers
    if any(size and budget % size for size in sizes):
        raise keys.invalid(ratios, f"should divide the indexer's top_k of {budget:,}")
    if dim < (turned := config.rope_dims or config.head_dim):
        raise keys.refuse(f"an indexer with heads of size {dim}, where rope turns {turned}")
    return Indexer(heads, dim, budget, sizes)


def _ngrams(keys: Keys, recurrence: Recurrence) -> Ngrams | None:
    def integers(name: str, count: int, least: int = 0) -> tuple[int, ...]:
        values = keys.unread.pop(name) if keys.is_array(name) else np.zeros(0)
        if values.dtype.kind not in "iu" or len(values) < count or values[:count].min() < least:
            raise keys.invalid(name, f"should hold {count} integers of at least {least}")
        return tuple(values[:count].tolist())

    if not keys.is_array("ple.layers"):
        return None
    if (count := len(keys.unread["ple.layers"])) != 1:
        raise keys.refuse(f"a model with n-gram embeddings in {count} layers")
    if (layer := integers("ple.layers", 1)[0]) >= len(recurrence.layers) or not recurrence.layers[layer]:
        raise keys.invalid("ple.layers", f"should name a recurrent layer, got {layer}")
    size, each = keys.positive("ple.ngram_size", int), keys.positive("ple.heads_per_ngram", int)
    if not 2 <= size <= _MOST_NGRAM or (heads := (size - 1) * each) > _MOST_NGRAM_HEADS:
        raise keys.refuse(
            f"n-grams of up to {size} tokens with {each} heads each",
            f"the limits are 2 to {_MOST_NGRAM} tokens and {_MOST_NGRAM_HEADS} heads in all",
        )
    offsets, sizes = integers("ple.head_offsets", heads), integers("ple.head_vocab_sizes", heads, least=1)
    rows, table = max(map(sum, zip(offsets, sizes, strict=True))), keys.file.tensors.get(f"{_TABLE}.weight")
    rows = max(rows, table.shape[0]) if table else rows  # The table may be padded.
    if rows >= 2**31:
        raise keys.refuse(f"a table of {rows:,} n-grams", f"the limit is {2**31 - 1:,}")
    if not 0 <= (boundary := keys.get("ple.eos_token_id", int)) < 2**31:
        raise keys.invalid("ple.eos_token_id", f"should be a token's id, got {boundary}")
    keys.unread.pop("ple.image_token_id", None)
    shape = rows, keys.positive("embedding_length_per_layer_input", int)
    multipliers, kernel_size = integers("ple.layer_multipliers", size), keys.positive("ple.conv_kernel", int)
    return Ngrams(layer, multipliers, offsets, sizes, boundary, shape, kernel_size)


def _ngram_keys(config: ModelFile) -> Written:
    layers, ends = config.metadata["ple_layer_ids"], config.metadata.get("eos_token_id")
    if (
        not isinstance(layers, list)
        or len(layers) > 1
        or type(layers[0]) is not int
        or not 0 < layers[0] < 2**31
    ):
        raise ValueError(f"{config.path}: ple_layer_ids = {shown(layers)} is not supported, only one layer")
    if isinstance(ends, list) and ends:  # transformers takes the first, and llama.cpp's converter the last.
        config = replace(config, metadata=config.metadata | {"eos_token_id": ends[0]})
    size, each = config.setting("ngram_size", int, 3), config.setting("heads_per_ngram", int, 8)
    width = config.setting("ple_embed_dim", int, config.setting("hidden_size", int))
    image = config.setting("image_token_id", int, 0)
    return {
        "ple.layers": np.array([layers[0] - 1], np.int32),
        "ple.ngram_size": size,
        "ple.heads_per_ngram": each,
        "ple.conv_kernel": config.setting("ple_conv_kernel_size", int, 4),
        "ple.eos_token_id": config.setting("eos_token_id", int),
        "embedding_length_per_layer_input": width // max((size - 1) * each, 1),
    } | ({"ple.image_token_id": image} if image else {})


def _table(shards: dict[int, Tensor], config: ModelFile) -> Tensor:
    """It is read shard by shard, since a published one takes 100 GB."""
    if max(shards) != len(shards) - 1 or len({(own.type, own.shape[1:]) for own in shards.values()}) > 1:
        raise ValueError(f"{config.path.parent}: the n-grams' shards have gaps, or differ in width or type")
    parts = [shards[index] for index in range(len(shards))]
    shape = (sum(own.shape[0] for own in parts), *parts[0].shape[1:])
    spans: Any = tuple(own.read for own in parts)
    return Tensor("ngram_embedding.weight", parts[0].type, shape, Joined(spans))


@dataclass(frozen=True, kw_only=True)
class HyperEnds(Ends):
    """Each stream starts as the embedding, and the head reads a last blend."""

    streams: Streams
    ngrams: Ngrams | None
    layers: int

    @property
    def embeds_each_layer(self) -> bool:  # type: ignore[override]
        return self.ngrams is not None

    @property
    def stream_width(self) -> int:
        return self.streams.count * self.width

    def embed(self, ctx: Context, ids: Array) -> Array:
        return jnp.tile(super().embed(ctx, ids), self.streams.count)

    def remembered(self, states: Sequence[Any]) -> tuple[Array, ...]:
        assert self.ngrams
        return (states[self.ngrams.layer][1].ids,)

    def layer_embeddings(self, ctx: Context, x: Array, ids: Array, earlier: Any = None) -> tuple[Any, ...]:
        """One layer gets all heads' rows, and the ids to remember."""
        assert self.ngrams
        nothing = jnp.full((*ids.shape[:-1], len(self.ngrams.multipliers) - 1), -1, ids.dtype)
        earlier = nothing if earlier is None else earlier[..., 0] - 1
        rows = lax.collapse(ctx.look_up(self.ngrams.rows(ids, earlier), _TABLE), -2)
        return tuple((rows, ids) if i == self.ngrams.layer else None for i in range(self.layers))

    def final_norm(self, ctx: Context, x: Array) -> Array:
        return self.streams.read(ctx, x, "output_hc", writes=False)[0]

    def slots(self) -> Slots:
        slots = {name: slot for name, slot in super().slots().items() if name != "output_norm.weight"}
        slots |= self.streams.slots(self.stream_width, "output_hc", writes=False)
        return slots | matrices(per_layer_token_embd=self.ngrams.table_shape) if self.ngrams else slots


@dataclass(frozen=True, kw_only=True)
class HyperBlock(WiredBlock):
    """Its sites "attn_in" and "ffn_in" are blends, and those that end in "out" span all the streams."""

    streams: Streams

    def __call__(self, ctx: Context, x: Array, state: Any) -> tuple[Array, Any]:
        if reader := self._reader:
            state, remembered = state or (None, None)
            y, remembered = reader(ctx, x, remembered)
            x += ctx.site("ngram_out", y)
        y, shares = self.streams.read(ctx, x, "hc_attn")
        y, state = self.mixer(ctx, ctx.site("attn_in", y), state)
        x += ctx.site("attn_out", self.streams.spread(y, shares))
        y, shares = self.streams.read(ctx, x, "hc_ffn")
        y = self.ffn(ctx, ctx.site("ffn_in", y), stream=x)
        x += ctx.site("ffn_out", self.streams.spread(y, shares))
        return x, (state, remembered) if reader and state else state

    @property
    def sites(self) -> tuple[str, ...]:
        return ("ngram_out", *super().sites) if self._reader else super().sites

    @property
    def fusions(self) -> Fusions:
        return super().fusions | self.streams.fusions("hc_attn") | self.streams.fusions("hc_ffn")

    def own_slots(self, width: int) -> Slots:
        slots = super().own_slots(width // self.streams.count)
        slots |= self.streams.slots(width, "hc_attn") | self.streams.slots(width, "hc_ffn")
        return slots | self._reader.slots() if self._reader else slots

    @property
    def _reader(self) -> "NgramReader | None":
        return self.mixer.reader if isinstance(self.mixer, DeltaNetWithNgrams) else None


class NgramState(NamedTuple):
    ids: Any  # [..., longest n-gram - 1, 1], the last ids plus 1, so that an empty cache holds none
    history: Any  # [..., reach, stream_width], the convolution's last inputs


@dataclass(frozen=True)
class NgramReader:
    """Each stream takes the n-grams' value as far as it matches their key. A convolution then widens that."""

    ngrams: Ngrams
    streams: Streams
    width: int

    def __call__(self, ctx: Context, x: Array, state: NgramState | None) -> tuple[Array, NgramState | None]:
        streams, (rows, ids) = self.streams, ctx.embedding
        key, value = ctx.linear(rows, "ple_key", "ple_value")
        products = streams.norm(ctx, key, "ple_norm_key") * streams.norm(ctx, x, "ple_norm_query")
        match = row_dots(streams.apart(products), jnp.full((), self.width**-0.5))[..., 0]
        root = jnp.sign(match) * ops.sqrt(jnp.maximum(ops.abs(match), 1e-6))
        taken = streams.spread(value, ops.sigmoid(root))
        normed = streams.norm(ctx, taken, "ple_norm_conv")
        # The taps lie a longest n-gram apart.
        gaps = [(0, 0, 0), (0, 0, len(self.ngrams.multipliers) - 1)]
        taps = lax.pad(ctx.weights["ple_conv1d.weight"].astype(jnp.float32), np.float32(0), gaps)
        result = taken + ops.silu(ops.causal_conv1d(normed, taps, state and state.history))
        if state is None:
            return result, None
        new = ids[..., None] + 1, normed
        return result, NgramState(
            *(history_after(*pair, ctx.counts) for pair in zip(state, new, strict=True))
        )

    def state_types(self, batch_shape: tuple[int, ...]) -> NgramState:
        size, channels = len(self.ngrams.multipliers), self.streams.count * self.width
        return NgramState(
            jax.ShapeDtypeStruct((*batch_shape, size - 1, 1), jnp.int32),
            jax.ShapeDtypeStruct((*batch_shape, (self.ngrams.kernel_size - 1) * size, channels), jnp.float32),
        )

    def slots(self) -> Slots:
        channels, inputs = (
            self.streams.count * self.width,
            len(self.ngrams.sizes) * self.ngrams.table_shape[1],
        )
        slots = matrices(ple_key=(channels, inputs), ple_value=(self.width, inputs))
        slots |= norms(channels, "ple_norm_key", "ple_norm_query", "ple_norm_conv")
        return slots | {"ple_conv1d.weight": Slot((channels, self.ngrams.kernel_size))}


@dataclass(frozen=True, kw_only=True)
class DeltaNetWithNgrams(DeltaNet):
    """The mixer of the layer that reads the n-grams. Its part of the cache holds the reader's state too."""

    reader: NgramReader

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> Any:
        return super().state_types(batch_shape, capacity, dtype), self.reader.state_types(batch_shape)


@dataclass(frozen=True, kw_only=True)
class AttentionWithIndexer(Attention):
    """Attention that has an indexer's tensors but sees every key, as a compress ratio of 0 asks."""

    index_heads: int
    index_dim: int

    def project(self, ctx: Context, x: Array) -> tuple[Array, Array | None, list[Array]]:
        q, gate, new = super().project(ctx, x)
        return q, gate, [*new, *ctx.linear(x, "indexer.q_proj", "indexer.k_proj")]

    def attend(self, ctx: Context, q: Array, new: list[Array], state: Any) -> tuple[Array, Any]:
        return super().attend(ctx, q, new[:2], state)

    @property
    def fusions(self) -> Fusions:
        rows = {"indexer.q_proj": self.index_heads * self.index_dim, "indexer.k_proj": self.index_dim}
        return super().fusions | {"indexer.qk_proj": rows}

    def slots(self, width: int) -> Slots:
        shapes: Any = {stem: (rows, width) for stem, rows in self.fusions["indexer.qk_proj"].items()}
        own = matrices(**shapes) | norms(self.index_dim, "indexer.q_norm", "indexer.k_norm")
        return super().slots(width) | own


class IndexedCache(NamedTuple):
    keys: Any  # [..., capacity, kv_heads, dim], after rope
    values: Any
    index_keys: Any  # [..., capacity, index_dim], as the indexer's matrix gave them


@dataclass(frozen=True, kw_only=True)
class SparseAttention(AttentionWithIndexer):
    """A token sees the blocks of keys that a small attention scores best, and its own unfinished block."""

    block_size: int
    budget: int

    head_axes = IndexedCache(1, 1, -1)

    def attend(self, ctx: Context, q: Array, new: list[Array], state: Any) -> tuple[Array, Any]:
        k, v, index_q, index_k = new
        if state is None and q.shape[-3] < self.budget + self.block_size:  # Every block is chosen.
            return super().attend(ctx, q, new, None)
        assert ctx.rotation
        q, k = (rotate(own, ctx.rotation, False) for own in (q, k))
        q, k, v = (self.head_site(ctx, *own) for own in (("attn_q", q), ("attn_k", k), ("attn_v", v)))
        positions = ctx.positions if ctx.real is None else jnp.where(ctx.real, ctx.positions, -1)
        if state is not None:
            pairs = zip(state, (k, v, index_k), strict=True)
            k, v, index_k = state = IndexedCache(*(written(*pair, positions) for pair in pairs))
        index_q = ctx.norm(index_q.reshape(*q.shape[:-2], self.index_heads, self.index_dim), "indexer.q_norm")
        index_q, blocks = rotate(index_q, ctx.rotation, False), self._block_keys(ctx, index_k)
        seen = chosen_keys(index_q, blocks, positions, self.block_size, self.budget)
        watch, cached = self.settings(ctx).get("watch"), None if state is None else positions
        return attend_to(q, k, v, seen, self.scale, watch, cached), state

    def _block_keys(self, ctx: Context, keys: Array) -> Array:
        """The mean of each block's keys, normed and turned to the block's first position."""
        assert self.rope
        size, count = self.block_size, keys.shape[-2] // self.block_size
        blocks = keys[..., : count * size, :].reshape(*keys.shape[:-2], count, size, self.index_dim)
        means = sum_in_order(blocks.astype(jnp.float32), -2)[..., None, :] / size
        normed = rms_norm_by_row(means, ctx.weights["indexer.k_norm.weight"], ctx.eps)
        rotation = self.rope.rotation(np.arange(count, dtype=np.int32) * size, None)
        return rotate(normed, rotation, False)[..., 0, :]

    def state_types(self, batch_shape: tuple[int, ...], capacity: int, dtype: DTypeLike) -> IndexedCache:
        shapes = (self.kv_heads, self.dim), (self.kv_heads, self.dim), (self.index_dim,)
        return IndexedCache(*(jax.ShapeDtypeStruct((*batch_shape, capacity, *own), dtype) for own in shapes))
