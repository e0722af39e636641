"""Calibrated files beside llama-quantize's with an importance matrix from the same tokens.

`python -m benchmarks.calibration 135M` runs one of the parts: 135M, scaling, dates, granite, 1.7B,
granite-grids or 1.7B-grids.
"""

import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import peers
from benchmarks.closeness import CONTEXT, llama_kl, texts
from benchmarks.timing import Row, seconds
from tljax import llm
from tljax.llm.compress.calibration import tokens

PEER = "llama-quantize with an importance matrix"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
DATES = Path(__file__).parents[1] / "examples" / "dates.py"
DATE_COLUMNS = {"prompt": "Written", "completion": "ISO"}


def run(parts: tuple[str, ...] = ()) -> Iterator[Row]:
    jobs = {"135M": _small, "scaling": _scaling, "dates": _dates, "granite": _granite, "1.7B": _large}
    jobs |= {"granite-grids": _granite_grids, "1.7B-grids": _large_grids}
    for part in parts or jobs:
        with tempfile.TemporaryDirectory() as folder:
            yield from jobs[part](Path(folder))


class Contest:
    """One model. Its first calibration writes the text, which the peer and later calibrations are given."""

    def __init__(self, name: str, source: Path, folder: Path, chunks: int) -> None:
        self.name, self.source, self.folder, self.chunks = name, source, folder, chunks
        self.imatrix, self._tokens, self._kls = folder / "imatrix.gguf", None, {}

    def first(self, mix: str, target: str) -> Iterator[Row]:
        ours = self.folder / f"calibrated-{mix}.gguf"
        took, busy, peak = self.calibrate(ours, type=mix)
        tokenizer = llm.Tokenizer.from_file(llm.files.open_model(self.source))
        windows = self._tokens.fitted.reshape(-1, tokens.WINDOW)
        (text := self.folder / "text.txt").write_text(
            "".join(tokenizer.decode(w[w >= 0], True) for w in windows)
        )
        options = (
            "-c",
            tokens.WINDOW,
            "-b",
            512,
            "-t",
            peers.THREADS,
            "--parse-special",
            "--no-escape",
            "--no-ppl",
        )
        command = peers.program("llama-imatrix"), "-m", self.source, "-f", text, "-o", self.imatrix, *options
        theirs = seconds(lambda: (peers.run(*command), self.peer(mix).name))
        what = f"{self.name} {mix} on {windows.size:,} tokens"
        yield Row(f"Calibrate {what}", "s", took, "llama-imatrix and llama-quantize", theirs, "<= 3")
        yield Row(f"Busy cores, {what}", "", busy, "all", peers.THREADS, ">= 0.85")
        yield Row(f"Peak memory, {what}", "GB", peak, "the limit", 6, "<= 1")
        yield from self.beside(f"{mix}, calibrated", ours, PEER, self.peer(mix), target)

    def sized(self, mix: str) -> Iterator[Row]:
        """`--size`, at the size of a mix that has been calibrated."""
        mixed = self.folder / f"calibrated-{mix}.gguf"
        self.calibrate(ours := self.folder / "sized.gguf", size=mixed.stat().st_size)
        return self.beside("by --size", ours, f"{mix}, calibrated", mixed, "<= 0.9")

    def calibrate(self, out: Path, **options: object) -> tuple[float, float, float]:
        """The seconds, the mean number of busy cores and the peak gigabytes of a process of its own."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            job = process.submit(_calibrate, self.source, out, self._tokens, **options)
            self._tokens, *figures = job.result()
        return tuple(figures)

    def peer(self, mix: str) -> Path:
        if not (path := self.folder / f"peer-{mix}.gguf").exists():
            peers.run(
                peers.program("llama-quantize"),
                "--imatrix",
                self.imatrix,
                self.source,
                path,
                mix,
                peers.THREADS,
            )
        return path

    def kl(self, path: Path, text: Path) -> float:
        if (path, text) not in self._kls:
            self._kls[path, text] = llama_kl(self.source, path, text, self.chunks)
        return self._kls[path, text]

    def beside(self, what: str, ours: Path, peer_name: str, theirs: Path, target: str) -> Iterator[Row]:
        sizes = [path.stat().st_size / 1e6 for path in (ours, theirs)]
        yield Row(f"Size, {self.name} {what}", "MB", sizes[0], peer_name, sizes[1], "<= 1")
        for kind, text in texts().items():
            yield Row(
                f"KL on {kind}, {self.name} {what}",
                "",
                self.kl(ours, text),
                peer_name,
                self.kl(theirs, text),
                target,
            )


def _calibrate(source: Path, out: Path, given: tokens.Tokens | None, **options: object) -> tuple:
    """It also returns the tokens, which `quantize_file` keeps to itself."""
    started, worked, sample, kept = time.perf_counter(), time.process_time(), tokens.sampled, []

    def sampled(*arguments: object) -> tokens.Tokens:
        kept.append(given or sample(*arguments))
        return kept[0]

    tokens.sampled = sampled
    llm.quantize_file(source, out, calibrate=True, **options)
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
    took = time.perf_counter() - started
    return kept[0], took, (time.process_time() - worked) / took, peak


def _small(folder: Path) -> Iterator[Row]:
    contest = Contest("135M", peers.model_file("135M", "F16"), folder, chunks=8)
    yield from contest.first("Q4_K_M", "<= 0.7")
    for mix in ("IQ4_NL", "Q4_0"):
        contest.calibrate(ours := folder / f"calibrated-{mix}.gguf", type=mix)
        yield from contest.beside(f"{mix}, calibrated", ours, PEER, contest.peer(mix), "<= 0.7")
    yield from contest.sized("Q4_K_M")
    for mix in ("Q4_K_M", "Q4_0"):
        llm.quantize_file(
            contest.source, ours := folder / f"weighted-{mix}.gguf", mix, imatrix=contest.imatrix
        )
        yield from contest.beside(f"{mix} by --imatrix", ours, PEER, contest.peer(mix), "<= 1.02")
    mixed = folder / "calibrated-Q4_K_M.gguf"
    (reference, tokenizer), (model, _) = (llm.load(path, "int8") for path in (contest.source, mixed))
    for kind, text in texts().items():
        kl = llm.compare(reference, model, tokenizer, text.read_text(), CONTEXT, chunks=contest.chunks).kl
        yield Row(
            f"KL on {kind} by compare", "", kl, "llama-perplexity", contest.kl(mixed, text), "0.95 to 1.05"
        )


def _scaling(folder: Path) -> Iterator[Row]:
    """On 2,048 tokens of data: ten times the records, and another process that keeps one core busy."""
    source, lines = peers.model_file("135M", "F16"), texts()["news"].read_text().split(". ")

    def timed(records: int) -> float:
        data = folder / "data.jsonl"
        data.write_text("".join(json.dumps({"text": lines[i % len(lines)]}) + "\n" for i in range(records)))
        command = "quantize", source, folder / "out.gguf", "--calibrate", data, "--calibration-tokens", 2048
        return seconds(lambda: peers.run(sys.executable, "-m", "tljax", *command))

    timed(10_000)  # It fills the cache of compiled programs.
    usual = timed(10_000)
    yield Row("Calibrate 135M from 100,000 records", "s", timed(100_000), "from 10,000", usual, "<= 1.5")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield Row("Calibrate 135M beside a busy process", "s", timed(10_000), "alone", usual, "<= 2")
        finally:
            other.kill()


def _granite(folder: Path) -> Iterator[Row]:
    return Contest("granite", peers.hub_model_file(GRANITE, "F16"), folder, chunks=6).first(
        "Q4_K_M", "<= 0.75"
    )


def _large(folder: Path) -> Iterator[Row]:
    contest = Contest("1.7B", peers.model_file("1.7B", "F16"), folder, chunks=8)
    yield from contest.first("Q3_K_M", "<= 0.75")
    yield from contest.sized("Q3_K_M")


def _granite_grids(folder: Path) -> Iterator[Row]:
    contest = Contest("granite", peers.hub_model_file(GRANITE, "F16"), folder, chunks=6)
    return contest.first("IQ3_XXS", "<= 0.7")


def _large_grids(folder: Path) -> Iterator[Row]:
    contest = Contest("1.7B", peers.model_file("1.7B", "F16"), folder, chunks=8)
    yield from contest.first("IQ2_M", "<= 0.7")
    contest.calibrate(ours := folder / "ours.gguf", type="IQ3_XXS")
    yield from contest.beside("IQ3_XXS, calibrated", ours, PEER, contest.peer("IQ3_XXS"), "<= 0.7")
    for mix in ("IQ3_XXS", "IQ2_M"):
        contest.calibrate(ours := folder / f"sized-{mix}.gguf", size=contest.peer(mix).stat().st_size)
        yield from contest.beside(f"by --size of {mix}", ours, PEER, contest.peer(mix), "<= 0.5")


def _dates(folder: Path) -> Iterator[Row]:
    """The walk of docs/finetuning.md."""
    base, adapter, tuned = (
        peers.model_file("135M", "Q4_K_M"),
        peers.CACHE / "dates.gguf",
        folder / "tuned.gguf",
    )
    peers.run(sys.executable, DATES, cwd=folder)
    if not adapter.exists():
        options = {"steps": 50, "lr": 2e-3, "schedule": "linear", "held_out": 0, "columns": DATE_COLUMNS}
        llm.finetune(base, folder / "train.csv", adapter, **options)
    llm.merge(base, adapter, tuned, "Q4_K_M", calibrate=folder / "train.csv", columns=DATE_COLUMNS)
    (model, tokenizer), (merged, _) = (llm.load(path, "int8") for path in (base, tuned))
    ours, theirs = (
        100 * llm.evaluate(own, tokenizer, folder / "test.csv", columns=DATE_COLUMNS).exact_match
        for own in (merged, model.with_adapter(llm.lora.load(adapter, model)))
    )
    yield Row("Dates right, merged and calibrated", "%", ours, "with the adapter", theirs, ">= 0.9")
    yield Row("Size, merged", "MB", tuned.stat().st_size / 1e6, "the base", base.stat().st_size / 1e6, "<= 1")


if __name__ == "__main__":
    for row in run(tuple(sys.argv[1:])):
        print(row, flush=True)
