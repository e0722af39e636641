"""ggml's own matrix product, called in this process from the natively built libraries."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

from benchmarks import peers
from tljax.quant.formats import FORMATS


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


P = c_void_p
_DISCARD = ctypes.CFUNCTYPE(None, c_int, c_char_p, P)(lambda *_: None)
# Each function's result, then its arguments.
_SIGNATURES = {
    "init": (P, _InitParams),
    "free": (None, P),
    "log_set": (None, P, P),
    "new_tensor_2d": (P, P, c_int, c_int64, c_int64),
    "mul_mat": (P, P, P, P),
    "new_graph": (P, P),
    "build_forward_expand": (None, P, P),
    "cpu_has_avx2": (c_int,),
    "cpu_has_neon": (c_int,),
    "backend_cpu_init": (P,),
    "backend_cpu_reg": (P,),
    "backend_cpu_buffer_type": (P,),
    "backend_cpu_set_n_threads": (None, P, c_int),
    "backend_get_device": (P, P),
    "backend_reg_get_proc_address": (P, P, c_char_p),
    "backend_dev_supports_op": (c_bool, P, P),
    "backend_alloc_ctx_tensors_from_buft": (P, P, P),
    "backend_buffer_free": (None, P),
    "backend_tensor_set": (None, P, P, c_size_t, c_size_t),
    "backend_tensor_get": (None, P, P, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, P, P),
}


@functools.cache
def library() -> SimpleNamespace:
    loaded = ctypes.CDLL(str(next(peers.program("llama-bench").parent.glob("libggml-cpu.*"))))
    ggml = SimpleNamespace()
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
        setattr(ggml, name, function)
    if not (ggml.cpu_has_avx2() or ggml.cpu_has_neon()):
        raise RuntimeError("llama.cpp was built without vector instructions, so it is no peer for speed")
    ggml.log_set(_DISCARD, None)
    ggml.backend = ggml.backend_cpu_init()
    ggml.backend_cpu_set_n_threads(ggml.backend, peers.THREADS)
    return ggml


def _buffer_types(ggml: SimpleNamespace) -> Iterator[int]:
    """In llama.cpp's order of preference: those that repack weights, then the plain one."""
    address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(P), P)(address)(ggml.backend_get_device(ggml.backend))
    for extra in extras:
        if not extra:
            break
        yield extra
    yield ggml.backend_cpu_buffer_type()


@contextmanager
def products(raw: np.ndarray, type: str, x: np.ndarray, copies: int) -> Iterator[Callable[[], np.ndarray]]:
    """A function that multiplies x [..., k] by `copies` copies of a weight, and gives the last result."""
    ggml, n, k = library(), len(raw), x.shape[-1]
    for buffer_type in _buffer_types(ggml):
        stored, working = (ggml.init(_InitParams(1 << 22, None, True)) for _ in range(2))
        weights = [ggml.new_tensor_2d(stored, FORMATS[type].ggml_id, k, n) for _ in range(copies)]
        rows = ggml.new_tensor_2d(working, FORMATS["F32"].ggml_id, k, x.size // k)
        results = [ggml.mul_mat(working, weight, rows) for weight in weights]
        buffers = [
            ggml.backend_alloc_ctx_tensors_from_buft(stored, buffer_type),
            ggml.backend_alloc_ctx_tensors_from_buft(working, ggml.backend_cpu_buffer_type()),
        ]
        try:
            if ggml.backend_dev_supports_op(ggml.backend_get_device(ggml.backend), results[0]):
                graph = ggml.new_graph(working)
                for weight, result in zip(weights, results, strict=True):
                    ggml.backend_tensor_set(weight, raw.ctypes.data, 0, raw.nbytes)
                    ggml.build_forward_expand(graph, result)
                ggml.backend_tensor_set(rows, x.ctypes.data, 0, x.nbytes)
                yield functools.partial(_compute, graph, results[-1], (*x.shape[:-1], n))
                return
        finally:
            for buffer, context in zip(buffers, (stored, working), strict=True):
                ggml.backend_buffer_free(buffer)
                ggml.free(context)


def _compute(graph: int, result: int, shape: tuple[int, ...]) -> np.ndarray:
    ggml, out = library(), np.empty(shape, np.float32)
    ggml.backend_graph_compute(ggml.backend, graph)
    ggml.backend_tensor_get(result, out.ctypes.data, 0, out.nbytes)
    return out
