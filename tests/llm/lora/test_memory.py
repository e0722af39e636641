"""A run against a faked limit, with the compiler's real figures."""

import re
import sys

import jax
import numpy as np
import pytest

from tests.llm.lora.runs import RECORDS, curve, planned, read_metrics
from tests.llm.tiny_models import write_tiny_model
from tljax.llm import devices
from tljax.llm.lora import memory, trainer

ACCUMULATE = trainer.Trainer._accumulate
LONG = [{"prompt": f"Hello {n}", "completion": "xyzw"[n] * 160} for n in range(4)]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """With enough layers that `remat` saves memory."""
    return write_tiny_model(
        tmp_path_factory.mktemp("deep") / "model.gguf", layers=4, type="Q8_0", ffn_width=512
    )


@pytest.fixture
def within(deep, tmp_path, monkeypatch):
    """Trains within a limit, and gives the losses, the peak, the programs that ran and the trainer."""

    def train(limit, data=LONG, count=1, mesh=None, **options):
        monkeypatch.setattr(devices, "free_memory", lambda _: limit)
        ran = {}

        def accumulate(self, state, batches, differentiate, scale):
            for batch in (batches := list(batches)):
                kind = batch.tokens.shape, differentiate, differentiate and self.remats(batch.tokens.shape)
                ran[kind] = self.program(*kind).memory_analysis()
            return ACCUMULATE(self, state, batches, differentiate, scale)

        monkeypatch.setattr(trainer.Trainer, "_accumulate", accumulate)
        run = planned(deep, data, tmp_path / "a.gguf", overwrite=True, **{"steps": 2} | options)
        run.train(jax.devices()[:count], sys.stdout, mesh=mesh)
        state = 7 * 4 * run._trainer.layout.size
        sizes = [
            m.argument_size_in_bytes + m.temp_size_in_bytes + m.output_size_in_bytes for m in ran.values()
        ]
        assert max(sizes) + state <= limit
        return curve(read_metrics(run.metrics)), max(sizes) + state, set(ran), run._trainer

    return train


def test_a_run_that_fits_compiles_only_what_it_runs(within):
    _, _, ran, own = within(1e9, RECORDS)
    assert set(own._programs) == ran and len(ran) == 2


@pytest.mark.slow
def test_less_memory_changes_how_a_step_is_computed_and_not_its_loss(within, monkeypatch):
    losses, needed, ((shape, _, remat),), _ = within(1e9)
    assert (shape[0], remat) == (4, False)

    def squeezed(share, **options):
        found, _, ((shape, _, remat),), _ = within(share * needed, **options)
        np.testing.assert_allclose(found, losses, rtol=1e-5)
        return shape[0], remat

    assert squeezed(0.9) == (4, True)
    assert squeezed(0.9, remat=False) == (2, False)
    assert squeezed(0.3)[0] < 4
    monkeypatch.setattr(memory, "_FEWEST_TOKENS", 64)
    assert squeezed(0.9) == (2, False)


@pytest.mark.slow
def test_a_run_that_cannot_fit_reads_no_weights_and_its_advice_works(within, tmp_path, monkeypatch):
    limit = 0.9 * within(1e9, batch_size=1, remat=False)[1]
    written = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with (
        monkeypatch.context() as patch,
        pytest.raises(MemoryError, match="`remat`, which is turned off") as refusal,
    ):
        patch.delattr("tljax.llm.lora.run.read_model")
        within(limit, remat=False)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == written
    length = int(re.search(r"`max_length` of (\d+)", str(refusal.value))[1])
    assert length >= 96
    within(limit, remat=False, max_length=length)
    within(limit, remat=True)


def test_an_adapter_that_is_too_large_is_named(within):
    with pytest.raises(MemoryError, match=r"for the adapter and Adam: it needs at least a `rank` of \d+ "):
        within(5e6, rank=512)


@pytest.mark.slow
def test_a_long_held_out_example_is_met_before_the_first_step(within, tmp_path):
    limit = 1.1 * within(1e9, RECORDS, held_out=0, batch_size=1, remat=True)[1]
    with pytest.raises(MemoryError, match="for one held-out example of"):
        within(limit, RECORDS, held_out_data=LONG)


@pytest.mark.slow
def test_both_sides_of_a_pair_count(within):
    pairs = [{"prompt": own["prompt"], "chosen": own["completion"], "rejected": "no"} for own in LONG]
    losses, needed, _, _ = within(1e9, pairs)
    found, _, ((shape, _, _),), _ = within(0.8 * needed, pairs, remat=False)
    assert shape[:2] == (2, 2)
    np.testing.assert_allclose(found, losses, rtol=1e-4)


def test_a_compiler_that_refuses_a_program_is_given_a_smaller_one(within, monkeypatch):
    def program(self, shape, *others, compiled=trainer.Trainer.program):
        if shape[0] > 2:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in memory space hbm")
        return compiled(self, shape, *others)

    monkeypatch.setattr(trainer.Trainer, "program", program)
    assert [shape[0] for shape, _, _ in within(1e9, remat=False)[2]] == [2]


@pytest.mark.slow
def test_weights_are_split_when_a_step_does_not_fit_beside_them(within, monkeypatch):
    monkeypatch.setattr(devices, "_IN_TRAINING", 1)
    _, needed, _, own = within(1e9, RECORDS, 2, batch_size=2, held_out=0, remat=True)
    assert own.model.mesh.shape == {"data": 2}
    with pytest.raises(MemoryError, match=r"mesh data=2.*`mesh` fsdp=2"):
        within(needed, RECORDS, 2, "data=2", held_out=0)
    assert within(needed, RECORDS, 2, held_out=0)[3].model.mesh.shape == {"fsdp": 2}
