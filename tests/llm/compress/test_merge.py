from dataclasses import replace

import gguf
import numpy as np
import pytest

from benchmarks.gpu import generated
from tests.llm.architectures.seeded import write_stored
from tests.llm.architectures.variants import ROWS
from tests.llm.lora.runs import products, random_adapter
from tests.llm.tiny_models import tiny_model, write_tiny_model
from tljax import llm
from tljax.llm import LowRank, lora
from tljax.llm.files import open_model, values, write_gguf
from tljax.llm.files.loading import read_config

UP, DOWN = "blk.0.ffn_up", "blk.0.ffn_down"


def weights(path):
    """As the gguf package reads them."""
    return {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}


def share(update, change):
    return float(np.sum(update * change) / np.sum(update**2))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A 4-bit file, its model, and an update of 0.4% of the weights, which is usual for a short run."""
    path = tmp_path_factory.mktemp("base") / "base.gguf"
    model = llm.load(write_tiny_model(path, layers=1, width=256, ffn_width=288, type="Q4_0"))[0]
    adapter = random_adapter(model, scale=0.02)
    return path, model, {name: adapter[name] for name in (UP, DOWN)}


@pytest.mark.parametrize("name", ROWS)
def test_every_matrix_of_every_architecture_gets_its_updates(stored_model, tmp_path, monkeypatch, name):
    monkeypatch.setattr(values, "_MOST_AT_ONCE", 64 * 50)
    model, folder = stored_model(name)[0], write_stored(tmp_path / "model", name)
    first, second = random_adapter(model), random_adapter(model, 2, 0.5, seed=1)
    assert llm.merge(folder, [first, second], tmp_path / "out.gguf").survived == pytest.approx(1)
    expected = {name: tensor.to_array() for name, tensor in open_model(folder).tensors.items()}
    for target, update in (*products(first).items(), *products(second).items()):
        expected[f"{target}.weight"] += update.T if target == "token_embd" else update
    merged = open_model(tmp_path / "out.gguf")
    assert read_config(merged) == model.config and merged.tensors.keys() == expected.keys()
    for key, tensor in merged.tensors.items():
        np.testing.assert_allclose(tensor.to_array(), expected[key], atol=1e-5, err_msg=key)


def test_by_default_a_small_update_survives_in_finer_types(base, tmp_path):
    path, model, adapter = base
    lora.save(tmp_path / "a.gguf", adapter, model)
    merged = llm.merge(path, tmp_path / "a.gguf", tmp_path / "out.gguf")
    assert merged.types == {f"{UP}.weight": "Q6_K", f"{DOWN}.weight": "Q8_0"} and merged.survived > 0.95
    before, after = weights(path), weights(tmp_path / "out.gguf")
    for name, update in products(adapter).items():
        assert share(update, after.pop(f"{name}.weight") - before[f"{name}.weight"]) == pytest.approx(
            1, abs=0.1
        )
    assert all(np.array_equal(after[name], before[name]) for name in after)
    llm.merge(path, adapter, tmp_path / "again.gguf")
    assert (tmp_path / "again.gguf").read_bytes() == (tmp_path / "out.gguf").read_bytes()


def test_a_large_update_or_none_needs_no_finer_type(base, tmp_path):
    path, _, adapter = base
    large, nothing = (
        LowRank(adapter[name].a, adapter[name].b, scale) for name, scale in ((UP, 3.0), (DOWN, 0.0))
    )
    assert llm.merge(path, {UP: large, DOWN: nothing}, tmp_path / "out.gguf").types == {
        f"{UP}.weight": "Q4_0"
    }
    assert llm.merge(path, {DOWN: nothing}, tmp_path / "out.gguf") == (1, {}, None)


def test_a_type_that_loses_the_update_is_reported(base, tmp_path):
    path, _, adapter = base
    with pytest.warns(UserWarning, match="of the update survived rounding to Q4_0"):
        merged = llm.merge(path, {UP: adapter[UP]}, tmp_path / "out.gguf", "Q4_0")
    change = weights(tmp_path / "out.gguf")[f"{UP}.weight"] - weights(path)[f"{UP}.weight"]
    assert merged.survived == pytest.approx(share(products(adapter)[UP], change), abs=1e-4)
    assert merged.survived < 0.2


def test_refusals_leave_every_file_as_it_was(base, tmp_path):
    path, model, adapter = base
    saved, out = tmp_path / "a.gguf", tmp_path / "out.gguf"
    lora.save(saved, adapter, model)
    a, b = adapter[UP].a, adapter[UP].b
    for arguments, cause in [
        ((adapter, path), "is an input"),
        ((saved, saved), "is an input"),
        (({}, out), "empty"),
        ((adapter, out, "Q9"), "unknown quantization type"),
        (({"output": adapter[UP]}, out), "no matrix of this model"),
        (({UP: LowRank(a, b * np.nan)}, out), "NaN"),
        (({UP: LowRank(a, b, 1e30)}, out), "ffn_up.weight: a weight of"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.merge(path, *arguments)
    assert list(tmp_path.iterdir()) == [saved]


def test_a_base_in_a_type_that_is_only_read(tmp_path):
    metadata, tensors = tiny_model(layers=1, width=256, ffn_width=256)
    for name, tensor in tensors.items():
        if len(tensor.shape) == 2:
            tensors[name] = replace(
                tensor, type="IQ3_S", read=generated.weight("IQ3_S", *tensor.shape).to_bytes().flatten
            )
    write_gguf(tmp_path / "base.gguf", metadata | {"general.file_type": 26}, tensors)
    update = random_adapter(llm.load(tmp_path / "base.gguf")[0], scale=0.02)[UP]
    assert llm.merge(tmp_path / "base.gguf", {UP: update}, tmp_path / "out.gguf").survived > 0.9
    merged = open_model(tmp_path / "out.gguf")
    assert (merged.tensors[f"{DOWN}.weight"].type, merged.metadata["general.file_type"]) == ("IQ3_S", 26)
