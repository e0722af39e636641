"""A model on a mesh gives what it gives on one device.

These run on two devices, and `test_on_more_devices` runs them again on four and on eight.
"""

import contextlib
import functools
import os
import re
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import tljax as tl
from tests.llm.architectures.seeded import write_stored
from tests.llm.architectures.variants import ROWS
from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.llm.model.config import model_slots
from tljax.llm.model.forward import fields_from, targets_of, tensors_of

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
MESHES = {
    2: [("fsdp=2", EXPLICIT), ("tensor=2", AUTO)],
    4: [("fsdp=4", AUTO), ("data=2,tensor=2", EXPLICIT)],
    8: [("data=2,fsdp=2,tensor=2", AUTO), ("fsdp=2,tensor=4", EXPLICIT)],
}[jax.device_count()]
KINDS = {"dense": "llama", "experts": "qwen3moe", "recurrent": "qwen35moe"}
TOKENS = np.random.default_rng(0).integers(3, 300, (4, 12)).astype(np.int32)
TOKENS[1, :3] = TOKENS[2, -4:] = -1
KEY = jax.random.key(0)


def make_mesh(sizes, kind=EXPLICIT):
    names, counts = zip(*(axis.split("=") for axis in sizes.split(",")), strict=True)
    return jax.make_mesh(tuple(map(int, counts)), names, axis_types=(kind,) * len(names))


def assert_close(got, expected, tolerance=2e-4):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def trained_adapter(model):
    """With b away from zero, so that both factors have gradients."""
    rng = np.random.default_rng(1)
    adapter = jax.eval_shape(lambda: llm.lora.init(model, KEY, rank=2, targets=targets_of(model)))
    return jax.tree.map(lambda x: 0.1 * rng.standard_normal(x.shape, np.float32), adapter)


def results(model, adapter, tokens=TOKENS):
    loss = jax.jit(jax.value_and_grad(llm.lora.loss))(adapter, model, tokens)
    return loss, llm.sample(model.with_adapter(adapter), tokens, KEY, max_tokens=4, temp=0).tokens


@pytest.fixture(scope="module", params=MESHES, ids=lambda own: f"{own[0]}-{own[1].name}")
def mesh(request):
    return make_mesh(*request.param)


@pytest.fixture(scope="module")
def on_one_device(tmp_path_factory):
    @functools.cache
    def run(name):
        folder = write_stored(tmp_path_factory.mktemp("stored"), name)
        model = llm.load(folder)[0]
        return folder, (adapter := trained_adapter(model)), results(model, adapter)

    return run


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    sizes = {"width": 256, "ffn_width": 256, "heads": 8, "kv_heads": 4, "layers": 1}
    return write_tiny_model(tmp_path_factory.mktemp("mesh") / "tiny.gguf", type="Q8_0", tied=False, **sizes)


@pytest.fixture(scope="module")
def alone(path):
    return llm.load(path)


@pytest.fixture(scope="module")
def split(path, mesh):
    return llm.load(path, mesh=mesh)[0]


def check_architecture(run, mesh):
    folder, adapter, (loss, tokens) = run
    with jax.set_mesh(mesh):
        got_loss, got_tokens = results(llm.load(folder, mesh=mesh)[0], adapter)
    assert_close(got_loss, loss)
    np.testing.assert_array_equal(got_tokens, tokens)


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.optimised] * (k != "dense")) for k in KINDS]
)
def test_the_loss_its_gradient_and_greedy_samples_are_one_devices(on_one_device, mesh, kind):
    check_architecture(on_one_device(KINDS[kind]), mesh)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() != 4, reason="one mesh with both kinds of split is enough")
@pytest.mark.parametrize("name", ROWS)
def test_every_architecture_gives_its_logits_with_and_without_a_cache(tmp_path, name):
    folder = write_stored(tmp_path, name)
    expected, model = llm.load(folder)[0](TOKENS), llm.load(folder, mesh=make_mesh("fsdp=2,tensor=2"))[0]
    for logits in model(TOKENS), model.extend(TOKENS, model.init_cache(12, 4))[0]:
        assert_close(np.asarray(logits)[TOKENS >= 0], np.asarray(expected)[TOKENS >= 0])


def test_no_device_holds_more_than_its_part_and_together_they_hold_the_file(alone, split, mesh):
    parts = mesh.size // mesh.shape.get("data", 1)
    for name, weight in tensors_of(alone[0]).items():
        if isinstance(weight, tl.QTensor):
            for own in tensors_of(split)[name], tensors_of(alone[0].with_mesh(mesh))[name]:
                np.testing.assert_array_equal(own.to_bytes(), weight.to_bytes())
                assert (
                    max(shard.data.nbytes for shard in own.data.addressable_shards)
                    <= 1.2 * weight.nbytes / parts
                )
    assert jax.tree.structure(split) == jax.tree.structure(alone[0].with_mesh(mesh))


def test_rows_that_do_not_divide_are_padded(tmp_path, mesh):
    file = write_tiny_model(tmp_path / "odd.gguf", width=96, ffn_width=176, heads=3, kv_heads=3, layers=1)
    (whole, _), (model, _) = llm.load(file), llm.load(file, mesh=mesh)
    up, adapter = model.layers[0]["ffn_up.weight"], trained_adapter(whole)
    assert up.shape == (176, 96) and len(up.data) > 11
    assert_close(tl.qmatmul(np.ones(96), up), tl.qmatmul(np.ones(96), whole.layers[0]["ffn_up.weight"]))
    np.testing.assert_array_equal(tl.dequantize(up), tl.dequantize(whole.layers[0]["ffn_up.weight"]))
    assert_close(model(TOKENS[0], adapter), whole(TOKENS[0], adapter))


@pytest.mark.slow
def test_the_caller_may_split_the_tokens(alone, split, mesh):
    rows = jax.P(tuple(name for name in mesh.axis_names if name != "tensor") or None)
    tokens, adapter = jax.device_put(TOKENS, jax.NamedSharding(mesh, rows)), trained_adapter(alone[0])
    with jax.set_mesh(mesh):
        got = jax.jit(llm.log_probs)(split, tokens), *results(split, adapter, tokens)
        logits = jax.jit(lambda model, tokens: model(tokens))(split, tokens)
    assert_close(got, (llm.log_probs(alone[0], TOKENS), *results(alone[0], adapter)))
    assert_close(np.asarray(logits)[0], alone[0](TOKENS[0]))
    assert jax.typeof(logits).sharding.spec[0] == jax.typeof(tokens).sharding.spec[0]


@pytest.mark.parametrize("inside", [pytest.param(False, marks=pytest.mark.slow), True])
def test_hooks_see_every_row_and_head_and_may_hold_any_array(alone, split, mesh, inside):
    sites = ["embed", "blk.0.attn_pattern", "blk.0.attn_heads", "blk.0.ffn_hidden", "blk.0.out"]

    def patched(strength, model):
        seen = model.record(TOKENS[::-1], *sites)[1]

        def hook(site):
            return lambda x, positions: x.at[0, 1].set(seen[site][3, 2]) + strength * x.mean(0, keepdims=True)

        logits, after = model.with_hooks({site: hook(site) for site in sites}).record(TOKENS, *sites)
        return (logits[0] ** 2).mean(), after

    run = jax.jit(jax.value_and_grad(patched, has_aux=True)) if inside else patched
    with jax.set_mesh(mesh) if inside else contextlib.nullcontext():
        got = run(0.1, split)
    assert_close(got, run(0.1, alone[0]))


@pytest.mark.slow
def test_text_and_figures_are_one_devices(alone, split):
    (model, tokenizer), prompts = alone, ["Hello", "the cat is", "Hello", "and"]
    steering = {"blk.0.ffn_hidden": lambda x: 2 * x}
    records = [{"prompt": prompt, "completion": "cat"} for prompt in prompts]

    def run(own):
        chat = llm.Chat(own.with_hooks(steering), tokenizer, max_tokens=3, temp=0)
        texts = (
            llm.generate(own, tokenizer, prompts, max_tokens=5, seed=3),
            chat.say("Hello"),
            chat.say("and"),
        )
        figures = (
            llm.evaluate(own, tokenizer, records).loss,
            llm.perplexity(own, tokenizer, "the cat " * 20, 16),
        )
        return texts, figures

    (texts, figures), (expected_texts, expected_figures) = run(split), run(model)
    assert texts == expected_texts
    assert figures == pytest.approx(expected_figures, rel=1e-4)
    assert llm.compare(model, split, tokenizer, "the cat " * 20, 16).kl_max < 1e-5


def test_several_answers_to_a_prompt_are_one_devices(alone, split):
    got, expected = (llm.sample(own, TOKENS[:2], KEY, 3, n=4) for own in (split, alone[0]))
    np.testing.assert_array_equal(got.tokens, expected.tokens)


@pytest.mark.slow
def test_one_devices_model_and_adapter_mix_with_a_mesh(alone, split, mesh):
    (model, tokenizer), adapter = alone, trained_adapter(alone[0])
    expected = llm.generate(model, tokenizer, "Hello", adapter=adapter, max_tokens=3)
    with jax.set_mesh(mesh):
        on_mesh = jax.device_put(adapter, jax.P())
        assert llm.generate(model, tokenizer, "Hello", adapter=on_mesh, max_tokens=3) == expected
        assert llm.compare(model, split, tokenizer, "the cat " * 20, 16).kl_max < 1e-5
    committed = jax.device_put(adapter, jax.devices()[0])
    along_text = jax.device_put(TOKENS[0], jax.NamedSharding(mesh, jax.P(mesh.axis_names[0])))
    assert_close(split(along_text, committed), model(TOKENS[0], adapter))
    other = make_mesh(f"data={jax.device_count()}")
    with jax.set_mesh(other), pytest.raises(ValueError, match=r"but jax.set_mesh has set data="):
        split(TOKENS)


def test_replaced_weights_get_their_gradients(alone, split, mesh):
    name = "blk.0.ffn_down.weight"
    dense, packed = np.asarray(tl.dequantize(alone[0].layers[0]["ffn_up.weight"])), alone[0].embedding

    def loss(weight, model):
        return llm.lora.loss(None, model.with_weights({name: weight}), TOKENS)

    got, expected = (
        jax.jit(jax.grad(loss))(dense, own.with_weights({"output.weight": packed}))
        for own in (split, alone[0])
    )
    assert_close(got, expected)


@pytest.mark.slow
def test_a_model_with_no_mesh_follows_its_tokens(alone):
    model, tokenizer = alone
    mesh = make_mesh(f"anything={jax.device_count()}")
    copies = jax.device_put(model, jax.NamedSharding(mesh, jax.P()))
    tokens = np.tile(TOKENS, (2, 1))
    with jax.set_mesh(mesh):
        scores = llm.log_probs(copies, jax.device_put(tokens, jax.P("anything")))
    assert_close(scores, llm.log_probs(model, tokens))
    assert llm.generate(copies, tokenizer, "Hello", max_tokens=3) == llm.generate(
        *alone, "Hello", max_tokens=3
    )


def test_a_decode_step_gathers_no_weight_and_each_device_has_some_of_the_cache(path):
    model = llm.load(
        path, mesh=make_mesh(f"data={max(jax.device_count() // 4, 1)},tensor={min(jax.device_count(), 4)}")
    )[0]
    cache = model.init_cache(64, 1)
    step = jax.jit(lambda model, cache: model.extend(TOKENS[:1, :1], cache)).lower(model, cache).compile()
    moves = re.findall(
        r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", step.as_text()
    )
    assert moves and not any("u32" in kind for kind, _ in moves)
    assert (
        max(
            np.prod(list(map(int, sizes.split(","))))
            for kind, _ in moves
            for sizes in re.findall(r"\[([\d,]+)\]", kind)
        )
        <= 320
    )
    keys = cache.layers[0].keys
    assert keys.addressable_shards[0].data.size * model.mesh.shape["tensor"] == keys.size


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() != 4, reason="needs four devices")
@pytest.mark.parametrize(("kind", "remat"), [(AUTO, False), (EXPLICIT, True)])
def test_a_step_with_fsdp_takes_under_half_of_the_weights_on_each_device(alone, kind, remat):
    """With SmolLM2-1.7B's sizes, in Q4_K."""
    sizes = {"width": 2048, "ffn_width": 8192, "heads": 32, "kv_heads": 32, "head_dim": 64, "layers": 24}
    config = replace(alone[0].config, vocab_size=49152, **sizes)
    tensors = {
        name: tl.QTensor.abstract("Q4_K", slot.shape) if slot.is_matrix else np.ones(slot.shape, np.float32)
        for name, slot in model_slots(config, ()).items()
        if slot.required
    }
    model = llm.Model(**fields_from(tensors, 24), config=config)
    adapter, tokens = jax.eval_shape(lambda: llm.lora.init(model, KEY)), np.zeros((4, 32), np.int32)
    step = jax.jit(jax.grad(functools.partial(llm.lora.loss, remat=remat)))
    used = step.lower(adapter, model.with_mesh(make_mesh("fsdp=4", kind)), tokens).compile().memory_analysis()
    total = used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
    assert total < sum(4 * leaf.size for leaf in jax.tree.leaves(model)) / 2


def test_bad_meshes_and_splits_are_named(path, alone):
    with pytest.raises(ValueError, match="an axis 'model', but the axes are data, fsdp and tensor"):
        llm.load(path, mesh=make_mesh(f"model={jax.device_count()}"))
    with pytest.raises(TypeError, match=r"should come from jax.make_mesh, got str"):
        llm.load(path, mesh="fsdp=2")
    mesh = jax.make_mesh((2,), ("fsdp",), axis_types=(EXPLICIT,), devices=jax.devices()[:2])
    by_hand = jax.device_put(alone[0], jax.NamedSharding(mesh, jax.P("fsdp")))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"split by hand.*with_mesh"):
        by_hand(TOKENS)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() != 2, reason="this is the run on more devices")
@pytest.mark.parametrize("devices", [4, 8])
def test_on_more_devices(devices):
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "", __file__]
    command += ["-k", "greedy_samples or gathers_no_weight"] * (devices == 8)
    settings = os.environ | {"TLJAX_TEST_DEVICES": str(devices)}
    done = subprocess.run(
        command, env=settings, cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() != 2, reason="it starts its own processes")
def test_over_two_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    folders = [str(write_stored(tmp_path / kind, name)) for kind, name in KINDS.items()]
    command, root = [sys.executable, "-m", "tests.llm.model.mesh_process", address], Path(__file__).parents[3]
    with contextlib.ExitStack() as stack:
        both = [
            subprocess.Popen([*command, str(i), *folders], cwd=root, stdout=subprocess.PIPE, text=True)
            for i in range(2)
        ]
        for process in both:
            stack.enter_context(process)
            stack.callback(process.kill)
        printed = [process.communicate(timeout=600)[0].splitlines()[-1] for process in both]
        assert [process.returncode for process in both] == [0, 0]
    assert printed[0] == printed[1] and printed[0].startswith("a fresh seed drew")
