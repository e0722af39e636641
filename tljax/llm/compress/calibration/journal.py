"""What a calibration has finished, kept beside its output so that a killed run can go on."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tljax.llm.files import ModelFile
from tljax.llm.files.outputs import locked, replacing

_SUFFIX = ".tljax.npz"

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Journal:
    """An entry's name holds a digest of all that led to it, so no run can take another's results."""

    folder: Path
    digest: bytes = b""

    def given(self, *facts: object) -> "Journal":
        """The journal of the steps that depend on these too."""
        digest = hashlib.sha256(self.digest)
        for fact in facts:
            if isinstance(fact, np.ndarray):
                digest.update(np.ascontiguousarray(fact).data)
                fact = fact.dtype, fact.shape
            digest.update(repr(fact).encode())
        return Journal(self.folder, digest.digest())

    def given_model(self, file: ModelFile) -> "Journal":
        journal = self.given(*(fact for pair in file.metadata.items() for fact in pair))
        for tensor in file.tensors.values():
            journal = journal.given(tensor.name, tensor.type, tensor.shape, tensor.read())
        return journal

    def __contains__(self, entry: str) -> bool:
        return self._path(entry).exists()

    def __getitem__(self, entry: str) -> dict[str, np.ndarray]:
        with np.load(self._path(entry)) as arrays:
            return dict(arrays)

    def __setitem__(self, entry: str, arrays: Arrays) -> None:
        with replacing(self._path(entry)) as stream:
            np.savez(stream, **arrays)  # type: ignore[arg-type]

    def once(self, entry: str, compute: Callable[[], Arrays]) -> dict[str, np.ndarray]:
        if entry in self:
            return self[entry]
        self[entry] = arrays = dict(compute())
        return arrays

    def _path(self, entry: str) -> Path:
        return self.folder / f"{self.given(entry).digest.hex()[:32]}{_SUFFIX}"


@contextmanager
def journal_for(out: Path) -> Iterator[Journal]:
    """It is removed once `out` is written, or if the request itself is at fault."""
    folder = out.with_name(f"{out.name}.calibration")
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, folder)
        try:
            stack.enter_context(locked(folder / "lock"))
        except TimeoutError:
            raise ValueError(f"another process is calibrating {out}") from None
        except OSError:  # Without locks, two runs at worst repeat each other's work.
            pass
        try:
            yield Journal(folder)
        except ValueError:
            _clear(folder)
            raise
        _clear(folder)


def _clear(folder: Path) -> None:
    for path in folder.glob(f"*{_SUFFIX}"):
        path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
