"""The three files that a run writes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tljax.llm.files import read_gguf
from tljax.llm.files.adapter import is_adapter


class Outputs:
    def __init__(self, adapter: Path) -> None:
        if adapter.is_dir():
            raise ValueError(
                f"{adapter} is a folder: name the adapter's file, such as {adapter / 'adapter.gguf'}"
            )
        stem = adapter.name.removesuffix(".gguf")
        self.adapter = adapter
        self.checkpoint = adapter.with_name(f"{stem}.checkpoint")
        self.metrics = adapter.with_name(f"{stem}.metrics.jsonl")

    def check(self, inputs: list[Path], keep_checkpoint: bool) -> None:
        """Refuse what would fail only after training, or would destroy something."""
        if not self.adapter.parent.is_dir():
            raise FileNotFoundError(f"cannot write {self.adapter}: there is no folder {self.adapter.parent}")
        for path in (self.adapter, self.checkpoint, self.metrics):
            if path.exists() and any(map(path.samefile, inputs)):
                raise ValueError(f"{path} is an input of this run: choose another name for the adapter")
        if self.adapter.exists() and not self._holds_adapter():
            raise ValueError(f"{self.adapter} exists and is not an adapter: choose another name")
        if keep_checkpoint and self.checkpoint.exists():
            raise ValueError(
                f"{self.checkpoint} is an earlier run's checkpoint: "
                "continue it with --resume, or replace it with --overwrite"
            )

    def rewind_metrics(self, step: int) -> None:
        """Drop the lines after `step`, which a run that was killed wrote after its last checkpoint."""
        with self.metrics.open("ab+") as stream:
            stream.seek(0)
            kept = 0
            for line in stream:
                if not step or not _is_whole_and_within(line, step):
                    break
                kept += len(line)
            stream.truncate(kept)

    def log(self, metrics: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(metrics) + "\n")

    def _holds_adapter(self) -> bool:
        try:
            empty = self.adapter.is_file() and not self.adapter.stat().st_size
            return empty or is_adapter(read_gguf(self.adapter))
        except ValueError:
            return False


def _is_whole_and_within(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False
