"""What a traced step did to a handle, split into arrays for its program and a recipe to replay each call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tljax.ffi.cell import Cell, Shadow, Signature
from tljax.ffi.tape import Boundary, Leaf


@dataclass(frozen=True, slots=True)
class Effect:
    new_signature: Signature | None  # None if the value stays
    sets_origin: bool
    new_origin: type[Leaf] | type[Boundary] | None
    sets_grad: bool
    added_refs: int

    @classmethod
    def of(cls, cell: Cell, start: Shadow | None, outputs: list[Any]) -> "Effect":
        """How `cell` differs from its `start`, or from a new handle. Its new arrays go to `outputs`."""
        kept = start is not None and cell.origin is start.origin
        sets_value = start is None or cell.value is not start.value
        effect = cls(
            new_signature=(cell.value.shape, cell.value.dtype) if sets_value else None,
            sets_origin=not kept,
            new_origin=None if cell.origin is None else Leaf if isinstance(cell.origin, Leaf) else Boundary,
            sets_grad=cell.grad is not (start.grad if start and kept else None),
            added_refs=cell.refs - (start.outer.refs if start else 1),
        )
        outputs += [cell.value] * sets_value + [cell.grad] * effect.sets_grad
        return effect

    def replay(self, cell: Cell, outputs: Iterator[Any]) -> None:
        if self.new_signature:
            cell.value, cell.signature, cell.repacked = next(outputs), self.new_signature, None
        if self.sets_origin:
            cell.origin = self.new_origin() if self.new_origin else None
        if self.sets_grad:
            assert isinstance(cell.origin, Leaf)
            cell.origin.grad = next(outputs)
        if self.added_refs:
            for _ in range(abs(self.added_refs)):
                cell.acquire() if self.added_refs > 0 else cell.release()
