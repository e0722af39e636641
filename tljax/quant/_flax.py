"""Lets `flax.serialization` store a QTensor.

It knows only the types that are registered with it. tljax must not import flax, so it waits for
somebody else to.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from tljax.quant.qtensor import QTensor

_MODULE = "flax.serialization"


def _to_state(q: QTensor) -> dict[str, Any]:
    """ggml's own bytes, which outlast any change to the layout in memory."""
    return {"type": q.type, "shape": np.array(q.shape), "bytes": q.to_bytes()}


def _from_state(target: QTensor, state: dict[str, Any]) -> QTensor:
    type, shape = state["type"], tuple(np.asarray(state["shape"]).tolist())
    if (type, shape) != (target.type, target.shape):
        raise ValueError(
            f"the stored QTensor is {type}{list(shape)}, but the target is {target.type}{list(target.shape)}"
        )
    raw = np.asarray(state["bytes"])
    data = [QTensor.from_bytes(raw[index], type, shape[-3:]).data for index in np.ndindex(shape[:-3])]
    return QTensor(jnp.stack(data).reshape(target.data.shape) if shape[:-3] else data[0], target.spec)


def _register(serialization: ModuleType) -> None:
    serialization.register_serialization_state(QTensor, _to_state, _from_state, override=True)


class _OnImport:
    """Steps aside for the usual finders, and registers once their loader has run."""

    _is_searching = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != _MODULE or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register
        return spec


if _MODULE in sys.modules:
    _register(sys.modules[_MODULE])
else:
    sys.meta_path.insert(0, _OnImport())
