"""The scheduler: allocate a graph, set its inputs, compute, and get its outputs."""

import logging
from collections.abc import Iterable
from typing import Any, Self

import jax

from tljax.graph import devices, transfer
from tljax.graph.devices import Backend
from tljax.graph.nodes import Graph, Tensor
from tljax.graph.placement import Placement
from tljax.graph.programs import Program, compile_runs

_log = logging.getLogger("tljax.graph")


class Scheduler:
    """Runs a graph on `backends`, in order of preference; by default on the best one.

    Unless they include a CPU without limits, the first CPU that they leave out is added as the fallback.

    >>> from tljax import graph
    >>> x = graph.tensor((2,))
    >>> y = graph.apply(tl.relu, x)
    >>> with graph.Scheduler() as sched:
    ...     sched.allocate(graph.build(y))
    ...     sched.set(x, [-1, 2])
    ...     sched.compute()
    ...     sched.get(y)
    array([0., 2.], dtype=float32)
    """

    def __init__(self, backends: Iterable[Backend] | None = None) -> None:
        self.backends = _with_fallback([devices.best_backend()] if backends is None else list(backends))
        self._freed = False
        self._graph: Graph | None = None
        # Kept across `reset`, because ggml's loops reset and allocate before every compute.
        self._compiled: dict[Graph, tuple[Placement, list[Program]]] = {}
        self._leaves: dict[Tensor, dict[Backend, Any]] = {}
        self._outputs: dict[Tensor, Any] = {}

    def allocate(self, graph: Graph) -> None:
        """Place and compile a graph, in place of any earlier one. Its inputs start unset."""
        self._check_not_freed()
        if not isinstance(graph, Graph):
            raise TypeError(f"allocate takes a graph, got {graph!r}; make one with graph.build(output)")
        if graph not in self._compiled:
            placement = Placement(graph, self.backends)
            self._compiled = {graph: (placement, compile_runs(graph, placement))}
            _log.info("placed a graph:\n%s", placement)
        self.reset()
        self._graph = graph
        for leaf in graph._leaves:
            if leaf._data is not None:
                self._store(leaf, leaf._data)

    @property
    def placement(self) -> Placement:
        """Where the nodes of the allocated graph run."""
        return self._compiled[self._allocated()][0]

    def set(self, tensor: Tensor, data: Any) -> None:
        """Copy data of the tensor's shape into an input. A quantized one takes a QTensor or ggml's bytes."""
        inputs = self._allocated().inputs
        if not isinstance(tensor, Tensor) or tensor not in inputs:
            raise ValueError(f"cannot set {tensor!r}: the inputs of the allocated graph are {list(inputs)}")
        self._store(tensor, transfer.to_input(tensor, data))
        self._outputs = {}

    def compute(self) -> None:
        """Run the graph on the inputs as they are now. This never compiles."""
        graph = self._allocated()
        if unset := [leaf for leaf in graph._leaves if leaf not in self._leaves]:
            raise ValueError(f"cannot compute with unset inputs {unset}; call set(tensor, data) first")
        copies = dict(self._leaves)
        for program in self._compiled[graph][1]:
            backend = program.backend
            for each in program.inputs:
                if backend not in copies[each]:
                    _log.debug("copying %s (%d bytes) to %s", each.name, each.nbytes, backend)
                    copies[each][backend] = jax.device_put(_first(copies[each]), backend.device)
            results = program.run(*(copies[each][backend] for each in program.inputs))
            copies.update(
                (each, {backend: value}) for each, value in zip(program.outputs, results, strict=True)
            )
        outputs = jax.block_until_ready([_first(copies[each]) for each in graph.outputs])
        self._outputs = dict(zip(graph.outputs, outputs, strict=True))

    def get(self, tensor: Tensor) -> Any:
        """A copy of an output or an input, as a NumPy array; a QTensor if it is quantized."""
        graph = self._allocated()
        if not isinstance(tensor, Tensor):
            raise TypeError(f"get takes a tensor of the graph, got {type(tensor).__name__}")
        if tensor in self._leaves:
            value = _first(self._leaves[tensor])
        elif tensor in self._outputs:
            value = self._outputs[tensor]
        elif tensor in graph.inputs:
            raise ValueError(f"cannot get {tensor}: this input is not set")
        elif tensor in graph.outputs:
            raise ValueError(
                f"cannot get {tensor}: it is not computed for the current inputs; call compute()"
            )
        else:
            raise ValueError(f"cannot get {tensor}: it is no output of the allocated graph; pass it to build")
        return transfer.to_host(value)

    def reset(self) -> None:
        """Drop the graph and its data. Allocating the same graph again does not recompile."""
        self._check_not_freed()
        self._graph, self._leaves, self._outputs = None, {}, {}

    def free(self) -> None:
        """Drop everything for good. Leaving a `with` block does this."""
        if not self._freed:
            self.reset()
            self._compiled, self._freed = {}, True

    def __enter__(self) -> Self:
        self._check_not_freed()
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def _check_not_freed(self) -> None:
        if self._freed:
            raise ValueError("this scheduler has been freed; make a new one")

    def _allocated(self) -> Graph:
        self._check_not_freed()
        if self._graph is None:
            raise ValueError("no graph is allocated; call allocate(graph.build(output)) first")
        return self._graph

    def _store(self, leaf: Tensor, data: Any) -> None:
        self._leaves[leaf] = {
            each: jax.device_put(data, each.device) for each in self.placement._holders(leaf)
        }


def _with_fallback(backends: list[Backend]) -> tuple[Backend, ...]:
    if not backends or not all(isinstance(each, Backend) for each in backends):
        raise TypeError(
            f"a scheduler takes one or more backends, such as graph.backend('cpu'), got {backends}"
        )
    cpus = [each for each in devices.backends() if each.device.platform == "cpu"]
    if not any(cpu in backends for cpu in cpus):
        listed = {each.device for each in backends}
        backends += [cpu for cpu in cpus if cpu.device not in listed][:1]
    return tuple(dict.fromkeys(backends))


def _first(copies: dict[Backend, Any]) -> Any:
    return next(iter(copies.values()))
