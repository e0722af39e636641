import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.llm.architectures.seeded import TOKENS
from tests.quant.reference import normal, relative_error
from tljax import llm, ops
from tljax.llm.model.hooks import is_tracing

IDS, V = TOKENS[:10], normal(64)


def add(v, x):
    return ops.add(x, v)


def test_recorded_sites_fit_together(model):
    logits, seen = model.record(IDS, "*")
    streams = model.hidden_states(model.embed(IDS))
    assert {site: x.shape for site, x in seen.items() if not site.startswith("blk.1")} == {
        "embed": (10, 64),
        "blk.0.attn_q": (10, 4, 16),
        "blk.0.attn_k": (10, 2, 16),
        "blk.0.attn_v": (10, 2, 16),
        "final_norm": (10, 64),
        "blk.0.attn_pattern": (4, 10, 10),
        "blk.0.attn_heads": (10, 4, 16),
        "blk.0.ffn_hidden": (10, 96),
    } | {f"blk.0.{site}": (10, 64) for site in ("attn_in", "attn_out", "ffn_in", "ffn_out", "out")}
    np.testing.assert_allclose(logits, model(IDS), atol=1e-5)
    np.testing.assert_allclose(
        [seen[site] for site in ("embed", "blk.0.out", "blk.1.out")], streams, atol=1e-5
    )
    np.testing.assert_allclose(
        seen["blk.0.out"] + seen["blk.1.attn_out"] + seen["blk.1.ffn_out"], streams[2], atol=1e-5
    )


@pytest.mark.parametrize("name", [pytest.param("gemma4 with experts", marks=pytest.mark.slow), "qwen35moe"])
def test_every_site_s_hook_changes_the_logits(stored_model, name):
    model = stored_model(name)[0]
    sites = list(jax.eval_shape(lambda: model.record(IDS, "*")[1]))
    assert {"blk.0.router", "blk.1.attn_pattern", "blk.0.attn_heads"} <= set(sites)

    def score(scales):
        def hook(scale):
            return lambda x: ops.mul(x, 1 + scale * jnp.arange(x.shape[-1]))

        return model.with_hooks(dict(zip(sites, map(hook, scales), strict=True)))(IDS)[-1, 7]

    assert (np.abs(jax.jit(jax.grad(score))(np.zeros(len(sites), np.float32))) > 1e-4).all()


def test_patching_a_layer_s_output_carries_another_text_over(model):
    expected, seen = model.record(IDS, "blk.0.out")
    patched = model.with_hooks({"blk.0.out": lambda _: seen["blk.0.out"]})
    np.testing.assert_allclose(patched(TOKENS[10:20]), expected, atol=1e-5)


def test_hooks_see_true_positions_with_a_cache_and_apply_everywhere(tiny):
    def steer(x, positions):
        return jnp.where((positions % 3 == 2)[..., None], add(V, x), x)

    def without_the_first_key(pattern):
        return pattern.at[..., 0].set(0)

    model = tiny[0].with_hooks({"blk.0.ffn_out": steer, "blk.1.attn_pattern": without_the_first_key})
    out = llm.sample(model, IDS[:6], jax.random.key(0), 4, temp=0)
    ids = np.concatenate([IDS[:6], out.tokens])
    scores = jax.jit(lambda: jax.nn.log_softmax(model(ids)))()
    assert relative_error(scores, np.asarray(jax.nn.log_softmax(tiny[0](ids)))) > 0.01
    np.testing.assert_allclose(out.log_probs, scores[5:-1].max(-1), atol=1e-4)
    assert llm.generate(model, tiny[1], IDS[:6], max_tokens=4, temp=0) == tiny[1].decode(out.tokens.tolist())
    loss = jax.jit(llm.lora.loss)(None, model, ids)
    np.testing.assert_allclose(loss, -scores[np.arange(9), ids[1:]].mean(), rtol=1e-5)


@pytest.mark.parametrize("remat", [False, True])
def test_a_hook_may_close_over_a_traced_value(model, remat):
    @jax.jit
    @jax.value_and_grad
    def loss(v):
        return llm.lora.loss(None, model.with_hooks({"blk.*.attn_in": lambda x: add(v, x)}), IDS, remat=remat)

    gradient = np.asarray(loss(0 * V)[1])
    norm = np.linalg.norm(gradient)
    above, below = (loss(h * gradient / norm)[0] for h in (0.01, -0.01))
    np.testing.assert_allclose((above - below) / 0.02, norm, rtol=0.01)


def test_a_traced_hook_steers_sampling(model):
    def first_token(v):
        steered = model.with_hooks({"blk.1.out": lambda x: add(v, 0 * x)})
        return llm.sample(steered, IDS, jax.random.key(0), 2, temp=0).tokens[1]

    vectors = normal(3, 64)
    np.testing.assert_array_equal(jax.vmap(first_token)(vectors), model.logits(vectors).argmax(-1))


def test_new_values_in_a_partial_compile_nothing(tiny, caplog):
    def answer(v):
        model = tiny[0].with_hooks({"blk.1.out": jax.tree_util.Partial(add, v)})
        return llm.generate(model, tiny[1], "Hello", max_tokens=4, temp=0)

    first = answer(9 * V)
    with jax.log_compiles():
        assert answer(-9 * V) != first
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda model: model.record(IDS, "blk.2.out"),
            r"no site .* embed, final_norm; blk.N.attn_in, .* for N in \[0, 1\]",
        ),
        (lambda model: model.with_hooks({"blk.0.router": abs}), "'blk.0.router' is no site"),
        (lambda model: model.with_hooks({"embed": V}), "should be a function, got ndarray"),
        (lambda model: model.with_hooks({"embed": lambda x: x[0]})(IDS), r"shape \(10, 64\), got \(64,\)"),
        (lambda model: model.with_hooks({"embed": lambda x: None})(IDS), "got NoneType"),
    ],
)
def test_bad_hooks_are_named(model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)


def test_a_function_s_free_variables_are_read_anew_by_each_with_hooks(model):
    def replace_all(x):
        return add(target, 0 * x)

    for target in normal(2, 64):
        out = llm.sample(model.with_hooks({"blk.1.out": replace_all}), IDS, jax.random.key(0), 1, temp=0)
        assert out.tokens[0] == model.logits(target).argmax()


def test_tracing_is_told_from_eager_calls():
    seen = [is_tracing()]
    for transform in jax.jit, jax.grad:
        transform(lambda x: seen.append(is_tracing()) or x)(1.0)
    assert seen == [False, True, True]
