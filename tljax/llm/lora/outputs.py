"""The three files that a run writes."""

import json
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tljax.llm.files.adapter import check_replaceable
from tljax.llm.files.disk import writing_to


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
        self._checkpoint_seen = self._checkpoint_stamp()

    def check(self, inputs: list[Path], keep_checkpoint: bool) -> None:
        """Refuse what would fail only after training, or would destroy something."""
        if not self.adapter.parent.is_dir():
            raise FileNotFoundError(f"cannot write {self.adapter}: there is no folder {self.adapter.parent}")
        for path in (self.adapter, self.checkpoint, self.metrics):
            if path.exists() and any(map(path.samefile, inputs)):
                raise ValueError(f"{path} is an input of this run: choose another name for the adapter")
        check_replaceable(self.adapter)
        if self.metrics.is_file():
            with self.metrics.open("rb") as stream:
                self._lock(stream, shared=True)
        if keep_checkpoint and self.checkpoint.exists():
            raise ValueError(
                f"{self.checkpoint} is an earlier run's checkpoint: "
                "continue it with `resume`, or replace it with `overwrite`"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs from these files. The lock is on the metrics, the one that is never replaced."""
        with self.metrics.open("ab") as stream:
            self._lock(stream)
            if self._checkpoint_stamp() != self._checkpoint_seen:
                raise ValueError(
                    f"another run wrote {self.checkpoint} while this one was starting: "
                    "choose another name for the adapter"
                )
            yield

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
        with writing_to(self.metrics), self.metrics.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(metrics) + "\n")

    def _lock(self, stream: IO[bytes], shared: bool = False) -> None:
        """It ends with the stream or the process, so a killed run leaves nothing to clear up."""
        if sys.platform == "win32":
            return
        import fcntl

        try:
            fcntl.flock(stream, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another run is writing {self.adapter}: wait for it, or choose another name for the adapter"
            ) from None
        except OSError as error:
            warnings.warn(
                f"cannot lock {self.metrics} ({error.strerror}), so start no other run on it", stacklevel=1
            )

    def _checkpoint_stamp(self) -> tuple[int, int] | None:
        found = self.checkpoint.stat() if self.checkpoint.exists() else None
        return found and (found.st_ino, found.st_mtime_ns)


def _is_whole_and_within(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False
