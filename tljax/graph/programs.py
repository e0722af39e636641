"""Each run of nodes on one backend, compiled as one XLA program."""

from collections.abc import Sequence
from typing import Any

import jax

from tljax.graph.devices import Backend
from tljax.graph.nodes import Graph, Node, Tensor, is_packed
from tljax.graph.placement import Placement


class Program:
    """Computes those results of `nodes` that are in `wanted`, from the operands that come from outside."""

    def __init__(self, backend: Backend, nodes: Sequence[Node], wanted: set[Tensor]) -> None:
        self.backend = backend
        made = dict.fromkeys(result for node in nodes for result in node.results)
        self.inputs = list(
            dict.fromkeys(each for node in nodes for each in node.operands if each not in made)
        )
        self.outputs = [each for each in made if each in wanted]

        def run(*inputs: Any) -> list[Any]:
            values = dict(zip(self.inputs, inputs, strict=True))
            for node in nodes:
                results = node.evaluate(*(values[operand] for operand in node.operands))
                values.update(zip(node.results, jax.tree.leaves(results, is_packed), strict=True))
            return [values[each] for each in self.outputs]

        here = jax.sharding.make_single_device_sharding(backend.device)
        placed = jax.jit(run, in_shardings=here, out_shardings=here)
        self.run = placed.lower(*(each._abstract for each in self.inputs)).compile()


def compile_runs(graph: Graph, placement: Placement) -> list[Program]:
    """The programs in the order in which they run. Each returns only outputs and what later ones read."""
    wanted, programs = set(graph.outputs), []
    for backend, nodes in reversed(placement._runs):
        programs.append(Program(backend, nodes, wanted))
        wanted.update(programs[-1].inputs)
    return programs[::-1]
