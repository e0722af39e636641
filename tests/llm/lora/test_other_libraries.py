"""An adapter in flax's and orbax's files."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from tests.llm.lora.runs import random_adapter
from tests.quant.test_other_libraries import assert_same
from tljax.llm import lora

pytestmark = pytest.mark.reference


def blank(adapter, scale):
    return {name: replace(own, scale=scale) for name, own in jax.tree.map(np.zeros_like, adapter).items()}


def training_state(adapter):
    return {"adapter": adapter, "optimizer": optax.adam(0.1).init(adapter)}


def test_flax_restores_the_stored_scale_whatever_the_target_s(model):
    from flax import serialization

    adapter = random_adapter(model, scale=16 / 3)
    stored = serialization.to_bytes(training_state(adapter))
    assert_same(serialization.from_bytes(training_state(blank(adapter, 2)), stored), training_state(adapter))
    assert_same(lora.restored(serialization.msgpack_restore(stored))["adapter"], adapter)


def test_orbax_restores_the_stored_scale_or_names_it(model, tmp_path):
    import orbax.checkpoint as ocp

    adapter, path = random_adapter(model, scale=16 / 3), tmp_path / "step"
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, training_state(adapter))
        checkpointer.wait_until_finished()
        whole = checkpointer.restore(path, training_state(blank(adapter, 16 / 3)))
        assert_same(whole, training_state(adapter))
        assert_same(lora.restored(checkpointer.restore(path))["adapter"], adapter)
        with pytest.raises(ValueError, match=r"scale=5\.333"):
            checkpointer.restore(path, training_state(blank(adapter, 2)))


def test_an_orbax_file_with_no_scale_takes_the_target_s(model, tmp_path):
    import orbax.checkpoint as ocp

    adapter = random_adapter(model, scale=3.0)
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "step", {name: {"a": u.a, "b": u.b} for name, u in adapter.items()})
        assert_same(
            checkpointer.restore(tmp_path / "step", blank(adapter, 3.0), partial_restore=True), adapter
        )
