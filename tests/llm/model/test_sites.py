"""Features, starting from a layer, and the gradients at sites."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tests.llm.architectures import originals
from tests.llm.model.test_meshes import AUTO, EXPLICIT, make_mesh
from tests.quant.reference import normal
from tljax import llm

IDS = np.random.default_rng(0).integers(3, 300, (2, 9))
PADDED = np.where([[0, 0, 1, 1, 0, 1, 1, 1, 1], [1] * 7 + [0] * 2], IDS, -1)
REAL = PADDED >= 0


def last_logit(logits):
    return logits[0, -1, 5] - logits[1, 6, 7]


def test_features_are_what_the_head_reads(model):
    logits, seen = model.record(model.embed(PADDED), "final_norm")
    features = np.asarray(model.features(PADDED))[REAL]
    np.testing.assert_allclose(np.asarray(seen["final_norm"])[REAL], features, atol=1e-6)
    head = np.asarray(tl.dequantize(model.embedding if model.head is None else model.head))
    np.testing.assert_allclose(features @ head.T, np.asarray(logits)[REAL], atol=1e-4)


def test_a_hook_on_the_final_norm_applies_everywhere(model):
    doubled = model.with_hooks({"final_norm": lambda x: 2 * x})
    expected = 2 * model(IDS)
    stream = model.hidden_states(model.embed(IDS))[-1]
    for logits in doubled(IDS), doubled.logits(stream), doubled.extend(IDS, model.init_cache(9, 2))[0]:
        np.testing.assert_allclose(logits, expected, atol=1e-4)
    scores = np.take_along_axis(jax.nn.log_softmax(expected[:, :-1]), IDS[:, 1:, None], -1)[..., 0]
    np.testing.assert_allclose(llm.log_probs(doubled, IDS), scores, atol=1e-4)
    with pytest.raises(ValueError, match=r"asks for positions, which model\.logits does not have"):
        model.with_hooks({"final_norm": lambda x, positions: x}).logits(stream)


def test_a_hook_may_ask_for_its_site_unless_it_binds_that_name(model):
    got = []
    hooks = {
        "blk.*.out": lambda x, site, positions: got.append(site) or x,
        "embed": lambda x, site="its own": got.append(site) or x,
        "final_norm": lambda site: site,
    }
    jax.eval_shape(lambda: model.with_hooks(hooks)(IDS))
    assert got == ["its own", "blk.0.out", "blk.1.out"]


def test_the_cache_holds_keys_and_values_as_hooks_left_them(model):
    hooked = model.with_hooks({"blk.0.attn_[qkv]": lambda x: x[..., ::-1]})
    whole = hooked(IDS)
    first, cache = hooked.extend(IDS[:, :5], model.init_cache(9, 2))
    cached = np.concatenate([first, hooked.extend(IDS[:, 5:], cache)[0]], 1)
    np.testing.assert_allclose(cached, whole, atol=1e-4)
    assert np.abs(whole - model(IDS)).max() > 1e-2


@pytest.mark.parametrize("start", [1, 2])
def test_the_later_layers_go_on_from_a_stream_with_its_padding(model, start):
    streams = model.hidden_states(model.embed(PADDED))
    later = model.hidden_states(streams[start], start=start)
    np.testing.assert_allclose(np.stack(later)[:, REAL], np.stack(streams[start:])[:, REAL], atol=1e-5)


def test_a_start_needs_the_keys_that_later_layers_share(stored_model):
    model = stored_model("gemma4")[0]
    stream = np.zeros((9, model.config.width), np.float32)
    with pytest.raises(ValueError, match=r"layer 2 reads the keys of layer 0, so `start` can be at most 0"):
        model.hidden_states(stream, tokens=IDS[0], start=1)
    with pytest.raises(ValueError, match="a layer from 0 to 4, got 5"):
        model.hidden_states(stream, start=5)


def test_gradients_are_those_after_the_hooks_and_zero_at_padding(model):
    sites = "embed", "blk.0.attn_k", "blk.0.out"
    hooked = model.with_hooks({"blk.0.attn_k": lambda x: 3 * x})
    seen, gradients = llm.site_gradients(hooked, last_logit, PADDED, *sites)
    assert tuple(seen) == tuple(gradients) == sites
    for site in sites:
        direction = normal(*seen[site].shape)
        metric = jax.jit(
            lambda step, site=site, direction=direction: last_logit(
                hooked.with_hooks({site: lambda x: x + step * direction})(PADDED)
            )
        )
        slope = (metric(1e-3) - metric(-1e-3)) / 2e-3
        assert np.vdot(gradients[site], direction) == pytest.approx(float(slope), rel=0.02, abs=2e-3)
        assert not np.asarray(gradients[site])[~REAL].any()


@pytest.mark.parametrize(
    ("metric", "sites", "message"),
    [(jnp.tanh, ["embed"], r"one number, got the shape \(2, 9, 320\)"), (jnp.sum, [], "at least one site")],
)
def test_a_bad_request_for_gradients_is_named(model, metric, sites, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: llm.site_gradients(model, metric, IDS, *sites))


def in_pytorch(theirs, metric, monkeypatch):
    """Each site's tensor, which keeps its gradient, from PyTorch's hooks."""
    import torch

    tensors, body = {}, theirs.requires_grad_().model

    def keep(site, value):
        tensors[site] = value[0] if isinstance(value, tuple) else value
        tensors[site].retain_grad()

    outputs = {
        "input_layernorm": "attn_in",
        "self_attn": "attn_out",
        "linear_attn": "attn_out",
        "post_attention_layernorm": "ffn_in",
        "mlp.gate": "router",
        "mlp": "ffn_out",
        "": "out",
    }
    inputs = {"self_attn.o_proj": "attn_heads", "linear_attn.out_proj": "attn_heads"}
    inputs["mlp.down_proj"] = "ffn_hidden"
    body.embed_tokens.register_forward_hook(lambda _, __, y: keep("embed", y))
    body.norm.register_forward_hook(lambda _, __, y: keep("final_norm", y))
    for i, layer in enumerate(body.layers):
        for name, module in layer.named_modules():
            if site := outputs.get(name):
                module.register_forward_hook(lambda _, __, y, site=f"blk.{i}.{site}": keep(site, y))
            if site := inputs.get(name):
                module.register_forward_pre_hook(lambda _, x, site=f"blk.{i}.{site}": keep(site, x))

    source = sys.modules[type(theirs).__module__]
    attend = source.eager_attention_forward

    def watched(module, q, k, v, *others, **options):
        by_token = [own.transpose(1, 2) for own in (q, k, v)]
        mixed, pattern = attend(module, *(own.transpose(1, 2) for own in by_token), *others, **options)
        for site, value in zip(("q", "k", "v", "pattern"), (*by_token, pattern), strict=True):
            keep(f"blk.{module.layer_idx}.attn_{site}", value)
        return mixed, pattern

    monkeypatch.setattr(source, "eager_attention_forward", watched)
    metric(theirs(input_ids=torch.tensor(IDS), use_cache=False).logits).backward()
    return tensors


def in_our_order(config, site, theirs, shape):
    """A GGUF interleaves the halves of Llama's queries and keys, and reorders Qwen's recurrent heads."""
    stem, *layer = site.split(".")[:0:-1] or [""]
    if stem == "attn_heads" and config.recurrence and config.recurrence.layers[int(layer[0])]:
        return theirs[..., config.family.reordering("ssm_out", (1, theirs.shape[-1]), config)[1]].reshape(
            shape
        )
    if stem in ("attn_q", "attn_k") and config.rope_interleaved:
        return np.stack(np.split(theirs, 2, -1), -1).reshape(shape)
    return theirs.reshape(shape)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "axes"),
    [("llama", ("tensor=2", EXPLICIT)), ("qwen3moe", ("tensor=2", AUTO)), ("qwen35", ("fsdp=2", EXPLICIT))],
)
def test_every_site_and_its_gradient_equal_pytorch_s_hooks(tmp_path, monkeypatch, name, axes):
    expected = in_pytorch(originals.build(f"{name}, narrow", tmp_path), last_logit, monkeypatch)
    for mesh in None, make_mesh(*axes):
        model = llm.load(tmp_path, mesh=mesh)[0]
        seen, gradients = llm.site_gradients(model, last_logit, IDS, "*")
        # PyTorch has no module that gives all the chosen experts' hidden units.
        assert {site for site in seen if not (model.config.experts and "hidden" in site)} == expected.keys()
        for site, tensor in expected.items():
            for ours, theirs in (seen[site], tensor.detach()), (gradients[site], tensor.grad):
                wanted = in_our_order(model.config, site, theirs.numpy(), ours.shape)
                np.testing.assert_allclose(ours, wanted, rtol=0, atol=1e-4, err_msg=site)
