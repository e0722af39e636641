import struct
from dataclasses import replace

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

from tests.llm.architectures.seeded import write_stored
from tests.llm.architectures.variants import ROWS
from tests.llm.lora.runs import random_adapter
from tests.llm.tiny_models import tiny_model, write_tiny_model
from tljax import llm
from tljax.cli import main
from tljax.llm.compress.calibration import heads, tokens
from tljax.llm.compress.calibration.costs import Slopes, squared_gradients, type_costs
from tljax.llm.compress.calibration.journal import Journal
from tljax.llm.compress.calibration.layerwise import Layerwise, hook
from tljax.llm.compress.calibration.run import Request
from tljax.llm.compress.calibration.sequence import BYTES, fit_in_order
from tljax.llm.compress.importance import read_imatrix
from tljax.llm.compress.sizing import parse_size
from tljax.llm.compress.writing import spool_in
from tljax.llm.files import Tensor, open_model, write_gguf

Q4_0 = gguf.GGMLQuantizationType.Q4_0
WORDS = ["the", "cat", "and", "is", "of", "to", "Hello", "user", "going", "system"]


def text(seed, words=2500):
    return " ".join(np.random.default_rng(seed).choice(WORDS, words))


def types_in(path):
    return {t.name: t.tensor_type.name for t in gguf.GGUFReader(path).tensors}


def kl(source, path, adapter=None):
    reference, tokenizer = llm.load(source)
    return llm.compare(
        reference.with_adapter(adapter), llm.load(path)[0], tokenizer, text(1), 64, chunks=6
    ).kl


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibration")
    write_tiny_model(folder / "source.gguf", tied=False)
    (folder / "text.txt").write_text(text(0))
    llm.quantize_file(folder / "source.gguf", folder / "plain.gguf", "Q4_0")
    return folder


@pytest.fixture
def source(folder):
    return folder / "source.gguf"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.gguf"


def test_a_calibrated_file_is_closer_at_the_same_size(folder, source, out):
    found = llm.quantize_file(source, out, "Q4_0", calibrate=folder / "text.txt")
    assert out.stat().st_size == (folder / "plain.gguf").stat().st_size
    assert kl(source, out) < 0.5 * kl(source, folder / "plain.gguf")
    assert found.kl == pytest.approx(kl(source, out), rel=0.35)
    assert list(out.parent.iterdir()) == [out]


def test_the_command_writes_its_own_text_and_prints_the_kl_last(folder, source, out, capsys):
    assert (
        main(
            [
                "quantize",
                str(source),
                str(out),
                "--type",
                "Q4_0",
                "--calibrate",
                "--calibration-tokens",
                "4096",
            ]
        )
        == 0
    )
    printed = capsys.readouterr()
    assert 0 < float(printed.out.split()[-1]) < 0.3 and "not fitted: 512" in printed.out
    assert "left" in printed.err
    assert kl(source, out) < kl(source, folder / "plain.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("name", ROWS)
def test_every_architecture(folder, tmp_path, out, name):
    source = write_stored(tmp_path / "model", name)
    llm.quantize_file(source, plain := tmp_path / "plain.gguf", "Q4_0")
    options = {"calibrate": folder / "text.txt", "calibration_tokens": 2048}
    by_size = name in ("qwen35moe", "phi3")  # Each choice of types is another program to compile.
    llm.quantize_file(
        source, out, **({"size": plain.stat().st_size} if by_size else {"type": "Q4_0"}), **options
    )
    assert out.stat().st_size <= plain.stat().st_size
    assert kl(source, out) < 0.7 * kl(source, plain)


def test_squared_gradients_predict_the_kl_of_a_small_error(source, tmp_path):
    file, (model, _) = open_model(source), llm.load(source)
    ids = np.random.default_rng(0).integers(3, 320, (4, 2, 256), np.int32)
    with spool_in(tmp_path) as spool:
        slopes = dict(squared_gradients(Layerwise(file, model.config, ids), spool, lambda _: None))
    noise = np.random.default_rng(1).normal(0, 0.02, (8, 256, 64)).astype(np.float32)
    noisy = model.with_hooks({"blk.0.ffn_out": lambda x: x + noise})
    p, q = (np.asarray(own(ids.reshape(8, 256)), np.float64) for own in (model, noisy))
    p, q = (x - np.log(np.exp(x).sum(-1, keepdims=True)) for x in (p, q))
    found = slopes["blk.0.ffn_down.weight"]
    assert (np.exp(p) * (p - q)).sum() == pytest.approx(found.by_row.sum() * 0.02**2 / 2, rel=0.1)
    assert found.by_token.sum() == pytest.approx(found.by_row.sum(), rel=1e-3)


def test_what_the_first_token_predicts_has_no_gradient(source, tmp_path):
    file, (model, _) = open_model(source), llm.load(source)
    ids = np.random.default_rng(0).integers(3, 320, (4, 2, 256), np.int32)
    with spool_in(tmp_path) as spool:
        slopes = dict(squared_gradients(Layerwise(file, model.config, ids), spool, lambda _: None))
    own, read_later = (slopes[f"blk.1.{stem}.weight"].by_token[::256] for stem in ("ffn_down", "attn_v"))
    assert not own.any() and read_later.all()


@pytest.mark.parametrize("sink_gradient", [1, 1e4])
def test_a_cost_pairs_each_tokens_input_with_its_own_gradient(sink_gradient):
    random = np.random.default_rng(0)
    w, x = (random.standard_normal((rows, 256), np.float32) for rows in (64, 4096))
    by_token = np.ones(len(x), np.float32)
    x[::256], by_token[::256] = x[::256] / 10, sink_gradient
    slopes = Slopes(by_token, np.full((1, len(w)), by_token.sum() / len(w)), x, None)
    error = gguf.dequantize(gguf.quantize(w, Q4_0), Q4_0) - w
    (cost,) = type_costs(Tensor.from_array("blk.0.attn_v.weight", w), ["Q4_0"], slopes)
    assert cost == pytest.approx(by_token @ np.square(x @ error.T).mean(1), rel=0.15)


def test_the_keys_and_values_of_a_sink_are_kept_closest(tmp_path):
    metadata, tensors = tiny_model(tied=False)
    table, sink = tensors["token_embd.weight"].to_array().copy(), 5
    table[sink] *= 100
    tensors["token_embd.weight"] = Tensor.from_array("token_embd.weight", table)
    write_gguf(source := tmp_path / "source.gguf", metadata, tensors)
    ids = np.random.default_rng(0).integers(6, 320, (2, 8, 64), np.int32)
    ids[..., 0] = sink
    run = Layerwise(open_model(source), llm.load(source)[0].config, ids)
    x = np.asarray(run.peek(0, run.read(0), 0, run.embedded()[0], ["attn_v.in"])["attn_v.in"])
    names = "blk.0.attn_k.weight", "blk.0.attn_v.weight"
    fit_in_order(run, dict.fromkeys(names, "Q4_0"), fitted := Journal(tmp_path), lambda _: None)
    for name in names:
        w = tensors[name].to_array()
        errors = np.square(x @ (gguf.dequantize(fitted[name][BYTES].reshape(len(w), -1), Q4_0) - w).T)
        assert errors[:, 0].mean() < 0.25 * errors[:, 1:].mean()


@pytest.mark.parametrize("add_bos", [False, True])
def test_only_a_model_without_bos_gets_openings(tmp_path, add_bos):
    write_tiny_model(source := tmp_path / "source.gguf", add_bos=add_bos)
    (model, tokenizer), fitted = (
        llm.load(source),
        np.arange(8192, dtype=np.int32).reshape(16, 2, 256) % 10 - 1,
    )
    found = np.array(tokens.openings(fitted, tokenizer, model.config), int).ravel()
    assert len(found) == (0 if add_bos else 512) and (found >= 0).all()
    assert add_bos or (len(set(found)) > 250 and np.isin(found, fitted).mean() >= 0.5)


def test_a_first_token_that_the_text_lacks_stays_close(folder, source, out, monkeypatch):
    """In a trained model it would fail to become the attention sink, which spoils the whole text."""
    ids, options = (
        np.arange(100, 300)[:, None],
        {"calibrate": folder / "text.txt", "calibration_tokens": 4096},
    )
    exact = llm.load(source)[0].features(ids)

    def error():
        llm.quantize_file(source, out, "Q4_0", tensor_types={"token_embd": "F32"}, **options)
        return np.square(llm.load(out)[0].features(ids) - exact).mean()

    with_openings = error()
    monkeypatch.setattr(tokens, "openings", lambda *_: [])
    assert with_openings < 0.7 * error()


def test_the_curvature_of_a_head_predicts_what_an_error_in_its_keys_costs(source, monkeypatch):
    monkeypatch.setattr(heads, "_TEMPERING", 1)
    monkeypatch.setattr(heads, "_curvatures", heads._curvatures.__wrapped__)
    model, random = llm.load(source)[0], np.random.default_rng(0)
    ids = random.integers(3, 320, (1, 8, 256), np.int32)
    run = Layerwise(open_model(source), model.config, ids)
    weights, flows = run.read(0), run.embedded()
    curvature = heads.couplings(run, 0, weights, flows)["blk.0.attn_k.weight"]
    exact = run.peek(0, weights, 0, flows[0], ["attn_out"])["attn_out"]
    for direction in np.linalg.eigh(curvature[1])[1].T[[0, -1]]:
        noise = (
            random.normal(0, 0.01, (8, 256, 1)) * np.outer(np.arange(len(curvature)) == 1, direction).ravel()
        )
        hooks = {"attn_k.out": hook("attn_k.out", jnp.add, noise.astype(np.float32))}
        noisy = run.peek(0, weights, 0, flows[0], ["attn_out"], hooks)["attn_out"]
        assert np.square(noisy - exact).sum() == pytest.approx(
            0.01**2 * direction @ curvature[1] @ direction, rel=0.3
        )


def test_records_are_packed_whole_and_the_held_out_ones_are_others(source):
    model, tokenizer = llm.load(source)
    records = [{"q": f"cat {i} " * (1 + i % 5), "a": "Hello"} for i in range(90)]
    fitted, held_out = tokens.from_data(
        records, {"prompt": "q", "completion": "a"}, tokenizer, model.config, 10**5
    )
    texts = [tokenizer.decode(ids[ids >= 0]) for ids in (fitted, held_out)]
    assert all(sum(f"\n{record['q']}\n" in own for own in texts) == 1 for record in records)
    assert 0 < (held_out >= 0).sum() < (fitted >= 0).sum() / 6


def test_size_and_types_by_hand(folder, source, out):
    size = (folder / "plain.gguf").stat().st_size + 8000
    patterns = {r"blk\.1\.ffn_down": "f16", "*ffn_down*": "Q4_0"}
    llm.quantize_file(source, out, size=size, calibrate=folder / "text.txt", tensor_types=patterns)
    types = types_in(out)
    assert size - 1000 < out.stat().st_size <= size
    assert (types["blk.0.ffn_down.weight"], types["blk.1.ffn_down.weight"]) == ("Q4_0", "F16")


def test_size_gives_bits_to_the_matrix_that_matters(folder, tmp_path, out):
    metadata, tensors = tiny_model(tied=False)
    for name, gain in (("blk.0.ffn_down.weight", 0.02), ("blk.1.ffn_down.weight", 10)):
        tensors[name] = Tensor.from_array(name, tensors[name].to_array() * np.float32(gain))
    write_gguf(tmp_path / "source.gguf", metadata, tensors)
    size = (folder / "plain.gguf").stat().st_size + 8000
    llm.quantize_file(tmp_path / "source.gguf", out, size=size, calibrate=folder / "text.txt")
    assert types_in(out)["blk.0.ffn_down.weight"] == "IQ4_NL" != types_in(out)["blk.1.ffn_down.weight"]


@pytest.mark.parametrize(
    ("inputs", "bits", "given", "count"),
    [
        (1024, 3, None, 16384),
        (6144, 3, None, 24576),
        (16384, 3, None, 32768),
        (16384, 4.5, None, None),
        (16384, 3, 99, 99),
    ],
)
def test_a_wide_model_at_few_bits_gets_more_tokens(source, inputs, bits, given, count):
    name, file = "blk.0.ffn_down.weight", open_model(source)
    file = replace(file, tensors={name: replace(file.tensors[name], shape=(64, inputs))})
    assert Request(None, given, None).to_fit(file, int(64 * inputs * bits / 8)).count == count


def test_sizes():
    sizes = ["80MB", "80 mb", "80M", "1.5GB", "2GiB", "500kB", 1234, "1234"]
    assert list(map(parse_size, sizes)) == [8e7, 8e7, 8e7, 15e8, 2 << 30, 5e5, 1234, 1234]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1kB"}, "smallest file of this model is 0.07 MB"),
        ({"size": "big"}, "such as 80MB"),
        ({"size": -5}, "such as 80MB"),
        ({"size": "1MB", "type": "Q4_0"}, "either it or `type`"),
        ({"calibrate": True, "imatrix": "any"}, "give one of them"),
        ({"calibrate": True, "calibration_tokens": 10**9}, "from 16 to 1,048,576"),
        ({"calibrate": True, "columns": {"prompt": "q"}}, "`calibrate` gives none"),
        ({"calibration_tokens": 100}, "no effect without `calibrate`"),
        ({"calibrate": [{"text": "a"}]}, "too short|no token"),
        ({"tensor_types": {"ffn_dwon": "Q8_0"}}, "matches no matrix.*ffn_down"),
        ({"tensor_types": {"ffn_down": "IQ1_S"}}, "type is one of"),
    ],
)
def test_refusals(source, out, options, message):
    with pytest.raises(ValueError, match=message):
        llm.quantize_file(source, out, **options)
    assert not list(out.parent.iterdir())


def test_the_output_cannot_replace_the_text(folder, source):
    with pytest.raises(ValueError, match="is an input"):
        llm.quantize_file(source, folder / "text.txt", calibrate=folder / "text.txt")


def test_a_nan_is_traced_to_its_tensor(folder, tmp_path, out):
    metadata, tensors = tiny_model(tied=False)
    name = "blk.1.ffn_up.weight"
    tensors[name] = Tensor.from_array(name, np.full(tensors[name].shape, np.nan, np.float32))
    write_gguf(tmp_path / "source.gguf", metadata, tensors)
    with pytest.raises(ValueError, match=f"{name}.* NaN"):
        llm.quantize_file(tmp_path / "source.gguf", out, calibrate=folder / "text.txt")


def test_a_q8_0_source_is_taken_with_a_warning(tmp_path, out):
    source = write_tiny_model(tmp_path / "source.gguf", type="Q8_0")
    with pytest.warns(UserWarning, match="15 of the tensors .* already Q8_0"):
        llm.quantize_file(source, out, "Q5_0")
    for old, new in zip(*(gguf.GGUFReader(path).tensors for path in (source, out)), strict=True):
        old, new = (gguf.dequantize(t.data, t.tensor_type) for t in (old, new))
        assert np.linalg.norm(new - old) < 0.05 * np.linalg.norm(old)


def test_merging_keeps_an_update_at_the_size_of_the_base(folder, tmp_path, out):
    base = folder / "plain.gguf"
    adapter = random_adapter(llm.load(base)[0], scale=0.2)
    with pytest.warns(UserWarning, match="add `calibrate`"):
        rounded = llm.merge(base, adapter, tmp_path / "rounded.gguf", "Q4_0")
    with pytest.warns(UserWarning, match="give a finer `type`"):  # A random update fits in no old codes.
        merged = llm.merge(base, adapter, out, calibrate=folder / "text.txt")
    assert types_in(out) == types_in(base)
    assert kl(base, out, adapter) < 0.7 * kl(base, tmp_path / "rounded.gguf", adapter)
    assert merged.comparison.kl > 0 and merged.survived > max(0.4, rounded.survived)


def write_imatrix(path, entries):
    if path.suffix == ".dat":
        parts = [
            struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 3, sums.size) + sums.tobytes()
            for name, sums in entries.items()
        ]
        path.write_bytes(struct.pack("<i", len(parts)) + b"".join(parts))
    else:
        tensors = [Tensor.from_array(f"{name}.in_sum2", sums) for name, sums in entries.items()]
        write_gguf(path, {"general.type": "imatrix"}, tensors)
    return path


@pytest.mark.parametrize("suffix", ["gguf", "dat"])
def test_an_importance_matrix_protects_its_heavy_columns(folder, source, tmp_path, out, suffix):
    sums, name = np.where(np.arange(64) % 32 == 5, 1e4, 1).astype(np.float32), "blk.1.attn_k.weight"
    imatrix = write_imatrix(tmp_path / f"imatrix.{suffix}", {"blk.1.attn_qkv.weight": sums})
    with pytest.warns(UserWarning, match="no entry for 11 matrices"):
        llm.quantize_file(source, out, "Q4_0", imatrix=imatrix)
    w, errors = open_model(source).tensors[name].to_array(), []
    for path in (out, folder / "plain.gguf"):
        (tensor,) = (t for t in gguf.GGUFReader(path).tensors if t.name == name)
        errors.append(np.abs(gguf.dequantize(tensor.data, tensor.tensor_type) - w)[:, 5::32].mean())
    assert errors[0] < 0.3 * errors[1]


def test_wrong_importance_matrices(folder, source, tmp_path, out):
    ones = np.ones(64, np.float32)
    whole = write_imatrix(tmp_path / "whole.dat", {"blk.0.attn_q.weight": ones})
    (tmp_path / "cut.dat").write_bytes(whole.read_bytes()[:-1])
    assert read_imatrix(whole)["blk.0.attn_q.weight"].tolist() == ones.tolist()
    for path, message in [
        (tmp_path / "cut.dat", "truncated"),
        (folder / "text.txt", "no importance matrix"),
        (source, "GGUF file, but no importance matrix"),
        (write_imatrix(tmp_path / "a.gguf", {"blk.0.attn_q.weight": ones[:32]}), "another model.*32 values"),
        (write_imatrix(tmp_path / "b.gguf", {"other": ones}), "another model.*no entry"),
        (write_imatrix(tmp_path / "c.gguf", {"blk.0.attn_q.weight": ones * np.nan}), "damaged"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.quantize_file(source, out, imatrix=path)
