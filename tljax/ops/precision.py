"""The modes that `activations=` names: in which types the products are computed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Precision(NamedTuple):
    name: str
    half: Any = None  # the 16-bit float type of the products' operands, if any
    int8: bool = False  # x is rounded block by block, as in ggml
    int16_gradient: bool = False  # a kernel may round both operands of the backward product

    @property
    def of_derivatives(self) -> "Precision":
        """Derivatives pass straight through the rounding to integers."""
        return self if self.half else MODES["f32"]

    @property
    def cache_dtype(self) -> Any:
        """A float16 model's keys and values may overflow float16, so its cache is bfloat16 too."""
        return jnp.bfloat16 if self.half else jnp.float16 if self.int8 else jnp.float32


MODES = {
    mode.name: mode
    for mode in (
        Precision("f32"),
        Precision("bf16", half=jnp.bfloat16),
        Precision("f16", half=jnp.float16),
        Precision("int8", int8=True),
        Precision("integer", int8=True, int16_gradient=True),
    )
}


def precision_of(activations: str) -> Precision:
    if activations not in MODES:
        raise ValueError(f"activations must be one of {tuple(MODES)}, got {activations!r}")
    return MODES[activations]


def default_activations(device: Any = None) -> str:
    """float32 on a CPU, and elsewhere the 16-bit type that the device multiplies fastest."""
    device = device or jax.config.jax_default_device or jax.local_devices()[0]  # type: ignore[attr-defined]
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    if device.platform == "cpu":
        return "f32"
    # NVIDIA's cards have bfloat16 from Ampere on. AMD's name their architecture in this field.
    capability = str(getattr(device, "compute_capability", ""))
    return "f16" if capability[:2] in ("5.", "6.", "7.") else "bf16"


def fastest_activations(training: bool = False, device: Any = None) -> str:
    if (default := default_activations(device)) != "f32":
        return default
    return "integer" if training else "int8"
