"""`tljax quantize` beside llama-quantize: the time of the whole command, the error and the perplexity."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np

from benchmarks import peers
from benchmarks.timing import Row, interleave, seconds
from tljax.llm.files import open_model

MIX = "Q4_K_M"
PEER = "llama-quantize"
PERPLEXITY_CHUNKS = 16


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.gguf"), Path(folder, "theirs.gguf")
        yield _time("135M", ours, theirs, rounds=3)
        errors = [_error(path, peers.model_file("135M", "F16")) for path in (ours, theirs)]
        yield Row(f"Relative RMS error, 135M {MIX}", "%", 100 * errors[0], PEER, 100 * errors[1], "< 1")
        text = peers.perplexity_text()
        scores = [peers.llama_perplexity(path, text, PERPLEXITY_CHUNKS) for path in (ours, theirs)]
        yield Row(f"Perplexity in llama.cpp, 135M {MIX}", "", scores[0], PEER, scores[1], "<= 1")
        yield _time("1.7B", ours, theirs, rounds=1)


def _time(size: str, ours: Path, theirs: Path, rounds: int) -> Row:
    source = peers.model_file(size, "F16")
    _read_through(source)
    our_command = [sys.executable, "-m", "tljax", "quantize", source, ours, "--type", MIX]
    their_command = [peers.program(PEER), source, theirs, MIX, str(peers.THREADS)]
    times = interleave(lambda: _seconds_of(our_command), lambda: _seconds_of(their_command), rounds=rounds)
    return Row(f"Quantize {size} from F16 to {MIX}", "s", times[0], PEER, times[1], "<= 1")


def _read_through(path: Path) -> None:
    """Brings the file into the page cache, so that whichever runs first does not pay for the disk."""
    with open(path, "rb") as stream:
        while stream.read(1 << 24):
            pass


def _seconds_of(command: list) -> float:
    return seconds(lambda: peers.run(*command))


def _error(quantized: Path, original: Path) -> float:
    """Over all the weights, as the gguf package decodes them."""
    exact, missed, total = open_model(original).tensors, 0.0, 0.0
    for name, tensor in open_model(quantized).tensors.items():
        w = exact[name].to_array().ravel()
        decoded = gguf.dequantize(tensor.read(), gguf.GGMLQuantizationType[tensor.type])
        missed += np.square(decoded - w).sum(dtype=np.float64)
        total += np.square(w).sum(dtype=np.float64)
    return float(np.sqrt(missed / total))
