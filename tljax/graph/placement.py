"""The choice of a backend for each node."""

import itertools
from collections.abc import Sequence

from tljax.graph.devices import Backend
from tljax.graph.nodes import Graph, Node, Tensor


class Placement:
    """Where each node of a graph runs, and the bytes that this takes on each backend. Print it.

    A node goes to the first backend that supports its op and has room for its results and for whichever
    of its operands are not there yet.
    """

    def __init__(self, graph: Graph, backends: Sequence[Backend]) -> None:
        self._resident: dict[Backend, set[Tensor]] = {backend: set() for backend in backends}
        self.nbytes = dict.fromkeys(backends, 0)
        self._homes: dict[Tensor, Backend] = {}
        chosen = {node: self._place(node.name, node.operands + node.results) for node in graph._nodes}
        for leaf in graph._leaves:
            if leaf not in self._homes:
                self._place(None, [leaf])
        self._runs: list[tuple[Backend, list[Node]]] = [
            (backend, list(nodes)) for backend, nodes in itertools.groupby(chosen, chosen.__getitem__)
        ]

    def __getitem__(self, tensor: Tensor) -> Backend:
        """The backend that computes a tensor, or the first that reads an input."""
        return self._homes[tensor]

    def __repr__(self) -> str:
        lines = []
        for number, (backend, nodes) in enumerate(self._runs, 1):
            lines.append(f"run {number} on {backend}")
            for node in nodes:
                operands = ", ".join(
                    each.name if self[each] == backend else f"{each.name} from {self[each]}"
                    for each in node.operands
                )
                lines += [
                    f"  {each} = {node.name}({operands}), {each.nbytes:,} bytes" for each in node.results
                ]
        for backend, used in self.nbytes.items():
            budget = "" if backend.memory is None else f" of {backend.memory:,}"
            lines.append(f"{backend} holds {used:,}{budget} bytes")
        return "\n".join(lines)

    def _holders(self, tensor: Tensor) -> list[Backend]:
        return [backend for backend, resident in self._resident.items() if tensor in resident]

    def _place(self, op: str | None, tensors: Sequence[Tensor]) -> Backend:
        refusals = []
        for backend, resident in self._resident.items():
            needed = sum(each.nbytes for each in tensors if each not in resident)
            if op is not None and not backend.supports(op):
                refusals.append(f"{backend} does not support it")
            elif backend.memory is not None and (free := backend.memory - self.nbytes[backend]) < needed:
                refusals.append(f"{backend} has {free:,} bytes free of the {needed:,} needed")
            else:
                resident.update(tensors)
                self.nbytes[backend] += needed
                for each in tensors:
                    self._homes.setdefault(each, backend)
                return backend
        raise ValueError(f"no backend can take {op or 'an input'}: {'; '.join(refusals)}")
