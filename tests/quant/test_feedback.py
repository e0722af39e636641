"""Rounding for a matrix's outputs. The gguf package decodes what is written."""

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

from tljax.llm.compress.calibration import objective
from tljax.llm.compress.calibration.objective import Evidence, hessian_of
from tljax.quant.quantizer import encode
from tljax.quant.quantizer.feedback import Fitter
from tljax.quant.quantizer.schemes import SCHEMES

K = 512
RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((24, K), np.float32)
# A few strong directions and unequal channels, as a model's activations have.
MIXING = (RANDOM.standard_normal((K, K)) / np.arange(1, K + 1)[:, None] * RANDOM.lognormal(size=K)).astype(
    "f"
)
FITTED, UNSEEN = RANDOM.standard_normal((2, 4096, K), np.float32) @ MIXING


def decoded(data, type):
    return gguf.dequantize(data, gguf.GGMLQuantizationType[type])


def output_error(data, type, x=UNSEEN, w=W):
    return np.square(x @ (decoded(data, type) - w).T, dtype=np.float64).sum()


def fit(w, type, evidence):
    return objective.fit([w], [type], evidence)[0]


def evidence(x, **others):
    return Evidence(x, np.ones(len(x), np.float32), **others)


@pytest.mark.parametrize("type", SCHEMES)
def test_every_format_is_much_closer_on_unseen_inputs(type):
    fitted = Fitter(hessian_of(evidence(FITTED)), type).encode(W)
    assert output_error(fitted, type) < 0.25 * output_error(encode(W, type), type)


@pytest.mark.parametrize("type", SCHEMES)
def test_weights_for_the_columns_lower_the_weighted_error(type):
    importance = np.square(FITTED).mean(0)
    errors = [
        np.square(decoded(data, type) - W).sum(0) @ importance
        for data in (Fitter(importance, type).encode(W), encode(W, type))
    ]
    # MXFP4 has only powers of two to choose among.
    assert errors[0] < (1 if type == "MXFP4" else 0.85) * errors[1]


@pytest.mark.parametrize("type", ["Q4_K", "IQ4_NL", "MXFP4", "IQ3_XXS", "IQ2_S", "IQ2_XXS"])
def test_numpy_rounds_as_well_as_the_native_library(type, monkeypatch):
    fitter = Fitter(hessian_of(evidence(FITTED)), type)
    native = fitter.encode(W[:11])
    monkeypatch.setenv("TLJAX_KERNEL", "xla")
    own = fitter.encode(W[:11])
    assert np.mean(fitter.cost(decoded(own, type) - W[:11])) == pytest.approx(
        np.mean(fitter.cost(decoded(native, type) - W[:11])), rel=0.05
    )
    # A tie that falls the other way changes the rest of its row.
    assert (own == native).all(1).sum() >= 8


def test_weights_that_were_trained_for_a_format_are_not_moved():
    w = decoded(encode(W, "Q4_0"), "Q4_0")
    np.testing.assert_array_equal(decoded(fit(w, "Q4_0", evidence(0.8 * FITTED, original=FITTED)), "Q4_0"), w)


def test_solving_and_costs_agree_with_numpy():
    hessian = hessian_of(evidence(FITTED))
    fitter, exact = Fitter(hessian, "Q4_K"), hessian.astype(np.float64)
    solved = np.linalg.solve(exact, W.T).T
    np.testing.assert_allclose(fitter.solve(W), solved, atol=1e-3 * np.abs(solved).max())
    costs = np.einsum("nk,kj,nj->n", W, exact, W) / exact.diagonal().mean()
    np.testing.assert_allclose(fitter.cost(W), costs, rtol=1e-3)


@pytest.mark.parametrize("aim", [{"original": FITTED}, {"outputs": FITTED @ W.T}])
def test_a_matrix_makes_up_for_an_error_in_its_inputs(aim):
    data = fit(W, "Q8_0", evidence(0.9 * FITTED, **aim))
    missed = [np.linalg.norm(0.9 * UNSEEN @ own.T - UNSEEN @ W.T) for own in (decoded(data, "Q8_0"), W)]
    assert missed[0] < 0.5 * missed[1]


def test_outputs_in_half_precision_cost_the_finest_format_nothing():
    x, outputs = (own.astype(jnp.bfloat16) for own in (FITTED, FITTED @ W.T))
    errors = [
        output_error(fit(W, "Q8_0", own), "Q8_0") for own in (evidence(x, outputs=outputs), evidence(FITTED))
    ]
    assert errors[0] < 1.1 * errors[1]


def test_a_matrix_adds_what_the_residual_stream_lacks():
    data = fit(W, "Q8_0", evidence(FITTED, outputs=1.1 * FITTED @ W.T))
    assert output_error(data, "Q8_0", w=1.1 * W) < 0.25 * output_error(encode(W, "Q8_0"), "Q8_0", w=1.1 * W)


def test_an_expert_adds_what_its_own_tokens_lack():
    experts = np.random.default_rng(0).permuted(np.tile([0, 1], (len(FITTED), 1)), axis=1)
    x = np.where(experts[..., None] == 1, FITTED[:, None], FITTED[::-1, None]).reshape(-1, K)
    stack = evidence(x, outputs=np.where(experts.reshape(-1, 1) == 1, 1.1, 0.9) * x @ W.T)
    data = fit(W, "Q8_0", stack.of_expert(experts, 1))
    assert output_error(data, "Q8_0", w=1.1 * W) < 0.25 * output_error(encode(W, "Q8_0"), "Q8_0", w=1.1 * W)


POOR = {
    "no tokens": FITTED[:0],
    "one token": FITTED[:1],
    "one token many times": FITTED[[0] * 4096],
    "zeros": 0 * FITTED[:64],
    "dead channels": FITTED * (np.arange(K) % 3 > 0),
    "one live channel": FITTED * (np.arange(K) == 7),
    "overflow": FITTED[:64] * np.float32(1e25),
}


@pytest.mark.parametrize("type", ["Q4_0", "Q2_K", "IQ4_XS"])
@pytest.mark.parametrize("name", POOR)
def test_poor_evidence_is_never_worse_than_plain_rounding(name, type):
    x = POOR[name].astype(np.float32)
    data, plain = fit(W, type, evidence(x)), encode(W, type)
    seen = x.astype(np.float64) if x.any() and name != "overflow" else np.eye(K)
    assert output_error(data, type, seen) <= output_error(plain, type, seen)
    assert np.abs(decoded(data, type) - W).mean() < 1.5 * np.abs(decoded(plain, type) - W).mean()


def test_a_hessian_that_cannot_be_factored_falls_back_to_its_diagonal(monkeypatch):
    broken = np.ones((K, K), np.float32) * 2 - np.eye(K, dtype=np.float32)
    monkeypatch.setattr("tljax.llm.compress.calibration.objective.hessian_of", lambda *_: broken)
    data = fit(W, "Q4_K", evidence(FITTED, original=FITTED))
    assert output_error(data, "Q4_K", np.eye(K)) <= output_error(encode(W, "Q4_K"), "Q4_K", np.eye(K))


@pytest.mark.parametrize("type", ["Q4_0", "Q4_1", "Q4_K", "Q6_K", "MXFP4", "IQ2_XS"])
def test_zeros_stay_zeros_and_bad_weights_are_refused(type):
    w = W * (np.arange(24) % 2)[:, None].astype(np.float32)
    assert not decoded(fit(w, type, evidence(FITTED)), type)[::2].any()
    with pytest.raises(ValueError, match="NaN or infinity"):
        fit(np.where(W > 3, np.nan, W), type, evidence(FITTED))


def test_the_rows_of_a_head_make_up_for_each_other():
    random = np.random.default_rng(1)
    w = random.standard_normal((64, K), np.float32)
    # Two heads, each seen along two directions and faintly along the rest.
    seen = random.standard_normal((2, 32, 32)) * np.where(np.arange(32) < 2, 1, 0.05)[:, None]
    curvature = seen.swapaxes(1, 2) @ seen

    def error(couplings):
        data = objective.fit([w[:32], w[32:]], ["Q4_0"] * 2, evidence(FITTED), couplings=couplings)
        misses = (decoded(np.concatenate(data), "Q4_0") - w) @ UNSEEN.T
        return np.square(seen @ misses.reshape(2, 32, -1)).sum()

    assert error([curvature[:1], curvature[1:]]) < 0.3 * error(None) < error([curvature[1:], curvature[:1]])


@pytest.mark.parametrize("value", [0, np.nan, np.inf])
def test_a_head_that_nothing_sees_is_rounded_row_by_row(value):
    (data,) = objective.fit([W], ["Q4_0"], evidence(FITTED), couplings=[np.full((2, 12, 12), value)])
    assert output_error(data, "Q4_0") == pytest.approx(
        output_error(fit(W, "Q4_0", evidence(FITTED)), "Q4_0"), rel=0.05
    )
