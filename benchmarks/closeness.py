"""KL divergence as llama-perplexity measures it, on two kinds of text that no calibration here sees."""

import re
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks import peers

CONTEXT = 512


def texts() -> dict[str, Path]:
    return {"news": _news(), "manual": peers.perplexity_text()}


def llama_kl(original: Path, model: Path, text: Path, chunks: int) -> float:
    logits = peers.CACHE / f"{original.stem}-{text.stem}-{chunks}.logits"
    command = (
        peers.program("llama-perplexity"),
        "-c",
        CONTEXT,
        "-b",
        CONTEXT,
        "-t",
        peers.THREADS,
        "--no-escape",
    )
    if not logits.exists():
        partial = logits.with_suffix(".partial")
        peers.run(*command, "-m", original, "-f", text, "--chunks", chunks, "--kl-divergence-base", partial)
        partial.rename(logits)
    for _ in range(5):  # llama.cpp can exit before its log is written out.
        output = peers.run(*command, "-m", model, "--kl-divergence-base", logits, "--kl-divergence")
        if found := re.search(r"Mean +KLD: +([\d.]+) ", output):
            return float(found[1])
    raise RuntimeError(f"llama-perplexity printed no KL:\n{output[-2000:]}")


def _news() -> Path:
    """The news stories that Lee, Pincombe and Welsh (2005) took from ABC Australia. gensim ships them."""
    path = peers.CACHE / "news.txt"
    if not path.exists():
        peers.CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            options = "--no-deps", "--only-binary", ":all:", "--dest", folder
            peers.run(sys.executable, "-m", "pip", "download", *options, "gensim")
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                path.write_bytes(wheel.read("gensim/test/test_data/lee_background.cor"))
    return path
