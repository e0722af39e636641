"""Training the rows' scales through the packed model."""

from dataclasses import replace

import gguf
import jax
import numpy as np
import pytest

from tests.llm.architectures.seeded import write_stored
from tests.llm.architectures.variants import ROWS
from tests.llm.compress.test_calibration import kl, text
from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.llm.compress.calibration import distillation, run
from tljax.llm.compress.calibration.journal import Journal
from tljax.llm.compress.calibration.layerwise import Layerwise
from tljax.llm.files import open_model
from tljax.llm.files.loading import read_config, read_model
from tljax.llm.model.forward import logits_of
from tljax.quant.quantizer import encode
from tljax.quant.quantizer.scaling import SCALABLE, scale_rows

IDS = np.random.default_rng(0).integers(3, 200, (24, 2, 32), np.int32)


def values_of(tensor):
    return gguf.dequantize(tensor.read().reshape(tensor.shape[0], -1), gguf.GGMLQuantizationType.Q8_0)


def packed_copy(source):
    llm.quantize_file(source, out := source.with_name("packed.gguf"), "Q8_0")
    return open_model(out)


@pytest.mark.parametrize("type", sorted(SCALABLE))
def test_scaled_rows_decode_to_the_product(type):
    data = encode(np.random.default_rng(0).standard_normal((6, 512), np.float32) + 0.5, type).reshape(
        2, 3, -1
    )
    factors = np.array([0.9, 1, 1.2])
    old, new = (
        gguf.dequantize(own, gguf.GGMLQuantizationType[type])
        for own in (data, scale_rows(data, type, factors))
    )
    np.testing.assert_allclose(new, old * factors[:, None], atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_what_is_trained_is_what_is_written(tmp_path, name):
    file, random = packed_copy(write_stored(tmp_path / "model", name)), np.random.default_rng(0)
    config, names = read_config(file), [name for name in file.tensors if distillation._can_scale(file, name)]
    factors = {name: random.uniform(0.7, 1.3, file.tensors[name].shape[-2]).astype("f") for name in names}
    scaled = {name: distillation._scaled(file.tensors[name], own) for name, own in factors.items()}
    model, written = (
        read_model(replace(file, tensors=file.tensors | own), config, "f32") for own in ({}, scaled)
    )
    wanted = written.features(IDS[0])
    misses = distillation.scaled_features(model, factors, IDS[0]) - wanted, model.features(IDS[0]) - wanted
    assert np.median(np.abs(misses[0])) < 0.02 * np.median(np.abs(misses[1]))
    gains = {name: (np.float32(0), 0 * own) for name, own in factors.items()}
    slopes = jax.grad(distillation._kl)(gains, model, model, IDS[0], wanted)
    assert not [name for name, (_, rows) in slopes.items() if not 0 < np.abs(rows).sum() < np.inf]


def test_wrong_scales_are_put_right_and_a_stopped_run_ends_the_same(tmp_path):
    source = write_tiny_model(tmp_path / "source.gguf")
    file, name = packed_copy(source), "blk.1.ffn_down.weight"
    config, right = read_config(file), values_of(file.tensors[name])
    wrong = distillation._scaled(file.tensors[name], np.resize([0.96, 1.04], len(right)))
    padded = np.where(np.arange(32) < 24 + np.arange(24)[:, None, None], IDS, -1)

    def distil(journal, advance):
        original = Layerwise(open_model(source), config, padded)
        packed = replace(file, tensors=file.tensors | {name: wrong})
        return values_of(distillation.distilled(original, packed, [name], journal, advance)[name])

    def stop(share):
        shares.append(share)
        if len(shares) == 20:
            raise KeyboardInterrupt

    found, shares = distil(Journal(tmp_path), lambda _: None), []
    assert np.linalg.norm(found - right) < 0.4 * np.linalg.norm(values_of(wrong) - right)
    with pytest.raises(KeyboardInterrupt):
        distil(Journal(tmp_path).given("again"), stop)
    np.testing.assert_array_equal(distil(Journal(tmp_path).given("again"), stop), found)
    assert len(shares) == 4 + len(IDS.reshape(-1, 32))  # No step was taken twice.


def test_what_follows_from_the_first_token_counts_but_less(tmp_path):
    """Left out, it drifted to a KL of 17 in SmolLM2-1.7B."""
    model = llm.load(write_tiny_model(tmp_path / "source.gguf"))[0]
    expected, got = np.random.default_rng(0).normal(0, 3, (2, 1, 2, model.config.width)).astype(np.float32)
    p, q = (np.asarray(jax.nn.log_softmax(logits_of(model, own)))[0] for own in (expected, got))
    first, second = (np.exp(p) * (p - q)).sum(-1)
    found = distillation._mean_kl(model, model, expected, got, np.ones((1, 2), bool))
    assert first > 0.5 and found == pytest.approx((np.log1p(first) + second) / 2, rel=1e-3)


@pytest.mark.parametrize(
    ("count", "distils", "taken"),
    [(8192, True, 0), (9216, True, 0), (12288, True, 4096), (32768, True, 16384), (32768, False, 0)],
)
def test_the_fit_keeps_its_usual_tokens_and_shares_none(count, distils, taken):
    fitted, distilled = run._shared_out(np.arange(count).reshape(-1, 2, 256), distils)
    assert distilled.size == taken and sorted([*fitted.flat, *distilled.flat]) == list(range(count))


@pytest.mark.slow
def test_a_file_of_few_bits_is_closer_for_it(tmp_path, monkeypatch):
    source, out = write_tiny_model(tmp_path / "source.gguf", width=256, ffn_width=256), tmp_path / "out.gguf"

    def error():
        llm.quantize_file(
            source, out, "IQ2_XXS", calibrate=[{"text": text(seed, 100)} for seed in range(2, 400)]
        )
        return kl(source, out)

    with_it = error()
    monkeypatch.setattr(run, "distilled", lambda original, packed, *_: packed.tensors)
    assert with_it < error()
