"""A calibration that is stopped, and one that has more data than it needs."""

import subprocess
import sys

import numpy as np
import pytest

from tests.llm.architectures.seeded import write_stored
from tests.llm.compress.test_calibration import kl, text
from tests.llm.tiny_models import write_tiny_model
from tljax import llm
from tljax.llm.compress.calibration import sequence, tokens

DATA = [{"text": text(seed, 40)} for seed in range(8)]
KILLED = """
import os, signal, sys
from tljax import llm
from tljax.llm.compress.calibration import sequence

use = sequence.Layer.use
sequence.Layer.use = lambda layer, tensor: (
    os.kill(os.getpid(), signal.SIGKILL) if tensor.name == "blk.3.ffn_up.weight" else use(layer, tensor)
)
llm.quantize_file(*sys.argv[1:], "Q4_0", calibrate=True, calibration_tokens=256)
"""


def watch_layers(monkeypatch, stop_at=None):
    started, start = [], sequence.Layer.__init__

    def watched(layer, run, rounded, index, *flows):
        if index == stop_at and index not in started:
            started.append(index)
            raise KeyboardInterrupt
        started.append(index)
        start(layer, run, rounded, index, *flows)

    monkeypatch.setattr(sequence.Layer, "__init__", watched)
    return started


@pytest.mark.parametrize(("data", "layers"), [(DATA, [0, 1, 1]), (DATA[1:], [0, 1, 0, 1])])
def test_only_the_same_request_goes_on_from_the_last_layer(tmp_path, monkeypatch, data, layers):
    source, out = write_tiny_model(tmp_path / "source.gguf", tied=False), tmp_path / "out.gguf"
    llm.quantize_file(source, unbroken := tmp_path / "unbroken.gguf", "Q4_0", calibrate=data)
    started = watch_layers(monkeypatch, stop_at=1)
    with pytest.raises(KeyboardInterrupt):
        llm.quantize_file(source, out, "Q4_0", calibrate=DATA)
    llm.quantize_file(source, out, "Q4_0", calibrate=data)
    assert started == layers and out.read_bytes() == unbroken.read_bytes()
    assert set(tmp_path.iterdir()) == {source, out, unbroken}


@pytest.mark.slow
def test_a_killed_run_writes_the_same_bytes_with_keys_that_layers_share(tmp_path, monkeypatch):
    source, out = write_stored(tmp_path / "model", "gemma4"), tmp_path / "out.gguf"
    assert subprocess.run([sys.executable, "-c", KILLED, source, out]).returncode == -9
    options = {"type": "Q4_0", "calibrate": True, "calibration_tokens": 256}
    llm.quantize_file(source, unbroken := tmp_path / "unbroken.gguf", **options)
    started = watch_layers(monkeypatch)
    monkeypatch.delattr(tokens, "sampled")
    llm.quantize_file(source, out, **options)
    assert started == [3] and out.read_bytes() == unbroken.read_bytes()


@pytest.mark.parametrize("is_prose", [False, True])
def test_a_sample_from_all_over_the_data_is_tokenized(tmp_path, monkeypatch, is_prose):
    model, tokenizer = llm.load(write_tiny_model(tmp_path / "source.gguf"))
    lines = [f"{'cat' if i < 10_000 else 'Hello'} is going to the system {i}." for i in range(20_000)]
    (path := tmp_path / "data.txt").write_text(" ".join(lines))
    read, encode = [], llm.Tokenizer.encode
    monkeypatch.setattr(
        llm.Tokenizer, "encode", lambda self, text, *a, **k: read.append(text) or encode(self, text, *a, **k)
    )
    data = path if is_prose else [{"text": line} for line in lines]
    fitted = tokens.from_data(data, None, tokenizer, model.config, 4096).fitted
    seen = tokenizer.decode(fitted[fitted >= 0])
    assert (fitted >= 0).sum() >= 4096 and "cat" in seen and "Hello" in seen
    assert 0 < sum(map(len, read)) < sum(map(len, lines)) / 4


@pytest.mark.slow
def test_a_mix_that_needs_data_calibrates_by_default(tmp_path):
    source = write_tiny_model(tmp_path / "source.gguf", width=256, ffn_width=256, layers=1)
    out, plain = tmp_path / "out.gguf", tmp_path / "plain.gguf"
    assert np.isfinite(llm.quantize_file(source, out, "IQ2_XS", calibration_tokens=2048).kl)
    types = {name: t.type for name, t in llm.files.open_model(out).tensors.items() if t.type != "F32"}
    llm.quantize_file(source, plain, tensor_types=types)
    assert kl(source, out) < 0.8 * kl(source, plain)
