"""What a layer's matrices are told to aim at, checked against the layer itself."""

import numpy as np
import pytest

from tests.llm.architectures.seeded import write_stored
from tljax.llm.compress.calibration.layer import Layer
from tljax.llm.compress.calibration.layerwise import Flow, Layerwise, by_token
from tljax.llm.files import open_model
from tljax.llm.files.loading import read_config

pytestmark = pytest.mark.slow


def layerwise(folder, name):
    file = open_model(write_stored(folder / "model", name))
    return Layerwise(file, read_config(file), np.random.default_rng(0).integers(3, 200, (2, 2, 32), np.int32))


def evidence_of(layer, stem):
    """The stages have to be taken in order."""
    return {stage[0]: layer.evidence(stage[0]) for stage in layer.stages}[stem]


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4_with_experts"])  # The experts have biases, and scales.
def test_with_no_error_so_far_an_expert_aims_at_its_own_product(tmp_path, name):
    run = layerwise(tmp_path, name)
    evidence = evidence_of(Layer(run, run, 0, run.embedded(), run.embedded()), "ffn_down_exps")
    for expert, w in enumerate(run.file.tensors["blk.0.ffn_down_exps.weight"].to_array()):
        own = evidence(expert)
        x, outputs = (values[own.tokens].astype(np.float32) for values in (own.x, own.outputs))
        assert np.linalg.norm(outputs - x @ w.T) <= 0.03 * np.linalg.norm(outputs)


def test_experts_are_fitted_by_the_originals_routing_and_run_by_their_own(tmp_path):
    run = layerwise(tmp_path, "granitemoe")
    weights, flows = run.read(0), [Flow(flow.x[::-1], flow.states) for flow in run.embedded()]
    after = by_token(run.step(0, weights, batch, flow)[0].x for batch, flow in enumerate(flows))
    site = "ffn_down_exps.experts"
    chosen = by_token(run.peek(0, weights, i, flow, [site])[site] for i, flow in enumerate(run.embedded()))
    added, layer = after - by_token(flow.x for flow in flows), Layer(run, run, 0, run.embedded(), flows)
    np.testing.assert_array_equal(evidence_of(layer, "ffn_down_exps")(1).tokens, np.flatnonzero(chosen == 1))
    layer.finish()
    misses = np.linalg.norm(by_token(flow.x for flow in flows) - after, axis=1) / np.linalg.norm(
        added, axis=1
    )
    assert np.quantile(misses, 0.9) < 0.02  # Half precision may turn a close choice.
