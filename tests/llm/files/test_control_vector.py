import gguf
import numpy as np
import pytest

from tests.llm.llama_reports import reported
from tests.llm.refusals import refused
from tests.llm.text.samples import generated_texts
from tests.llm.tiny_models import write_tiny_model
from tests.quant.reference import normal
from tljax import llm
from tljax.cli import main

V = normal(64)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "tiny.gguf", layers=4)


@pytest.fixture(scope="module")
def model(path):
    return llm.load(path)[0]


def test_direction_n_is_added_to_the_output_of_block_n(model, tmp_path):
    llm.save_control_vector(tmp_path / "v.gguf", {2: V}, model)
    reader = gguf.GGUFReader(tmp_path / "v.gguf")
    assert [(tensor.name, tensor.data.tolist()) for tensor in reader.tensors] == [("direction.2", V.tolist())]
    assert reader.fields["controlvector.model_hint"].contents() == "llama"
    steered = model.with_hooks(llm.load_control_vector(tmp_path / "v.gguf", model, strength=0.5))
    before, after = (np.array(each.hidden_states(model.embed([5]))) for each in (model, steered))
    np.testing.assert_allclose((after - before)[:4, 0], [0 * V, 0 * V, 0 * V, V / 2], atol=1e-5)


@pytest.mark.parametrize(
    ("directions", "message"),
    [
        ({}, "no directions"),
        ({0: V}, "from 1 to 3, got 0"),
        ({4: V}, "got 4"),
        ({1: V[:9]}, "width is 64"),
        ({1: V * np.nan}, "NaN"),
    ],
)
def test_directions_that_llama_cpp_would_not_apply_are_refused(model, tmp_path, directions, message):
    with refused(message):
        llm.save_control_vector(tmp_path / "v.gguf", directions, model)
    assert not list(tmp_path.iterdir())


def test_a_model_is_no_control_vector(model, path):
    with refused("tiny.gguf: this is no control vector"):
        llm.load_control_vector(path, model)


@pytest.mark.reference
def test_llama_perplexity_changes_as_ours_does(model, path, llama_cpp, tmp_path, capsys):
    (tmp_path / "text").write_bytes("".join(generated_texts(60)).encode().replace(b"\r", b"") + b".")
    llm.save_control_vector(tmp_path / "a.gguf", {1: 3 * V}, model)
    llm.save_control_vector(tmp_path / "b.gguf", {1: V[::-1], 3: -V}, model)
    llm.save_control_vector(tmp_path / "next.gguf", {2: 3 * V}, model)
    common, figures = [path, "-f", tmp_path / "text", "-c", "128", "--chunks", "4"], []
    first = ["--control-vector", tmp_path / "a.gguf"]
    for flags in (
        [],
        ["--control-vector", tmp_path / "next.gguf"],
        [*first, "--control-vector-scaled", f"{tmp_path / 'b.gguf'}:-1.5"],
        first,
    ):
        assert not main(list(map(str, ["perplexity", *common, *flags, "--activations", "f32"])))
        figures.append(float(capsys.readouterr().out.split()[-1]))
        theirs = reported([llama_cpp("llama-perplexity"), "-m", *common, "--no-escape", *flags])
        assert figures[-1] == pytest.approx(theirs, rel=1e-3)
    assert all(abs(other / figures[-1] - 1) > 3e-3 for other in figures[:-1])
