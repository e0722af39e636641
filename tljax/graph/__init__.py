"""Describe a graph with no data, place it on backends, and compute it, as ggml's scheduler does."""

from tljax.graph.devices import Backend, backend, backends, best_backend
from tljax.graph.nodes import Graph, Tensor, apply, build, mul_mat, tensor
from tljax.graph.placement import Placement
from tljax.graph.scheduler import Scheduler

__all__ = [
    "Backend",
    "Graph",
    "Placement",
    "Scheduler",
    "Tensor",
    "apply",
    "backend",
    "backends",
    "best_backend",
    "build",
    "mul_mat",
    "tensor",
]
