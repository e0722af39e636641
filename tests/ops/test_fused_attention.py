"""cuDNN and splash attention without their devices: interpreted, lowered, and refused by their check."""

import re
from dataclasses import dataclass
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import tljax as tl
from tests.ops.case import quick_jit
from tests.ops.test_attention import abstract, both_passes, errors, formula, operands
from tljax.ops.attention_kernels import fused
from tljax.ops.attention_kernels.blocked import Blocked
from tljax.ops.attention_kernels.scores import Settings
from tljax.ops.attention_kernels.splash import Splash


def lowered(platform, attend=tl.attention, seq=512, dim=128, dtype=jnp.bfloat16, **settings):
    def loss(q, k, v):
        return jnp.square(attend(q, k, v, **settings)).sum()

    heads = (abstract(2, seq, count, dim, dtype=dtype) for count in (4, 2, 2))
    return jax.jit(jax.grad(loss, (0, 1, 2))).trace(*heads).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seq", "settings"),
    [
        (300, {"causal": True, "window": 100, "softcap": 3.0}),
        (384, {"causal": False, "window": 130, "softcap": None}),
        (256, {"causal": False, "window": 0, "softcap": None}),
        (1024, {"causal": True, "window": 0, "softcap": None}),
    ],
)
def test_interpreted_splash_attention_follows_the_formula(seq, settings):
    kernel = fused.Fused(Splash(Settings(0.3, **settings, half=jnp.bfloat16), interpret=True))
    arrays = operands(seq, seq, dim=64, width=128, heads=2, groups=1)

    def ours(q, k, v, sinks, g):
        out, lse = kernel.forward(q, k, v, jnp.broadcast_to(sinks, (2, 2)))
        return out, *kernel.backward(q, k, v, out, lse, g)

    expected = quick_jit(both_passes(formula, scale=0.3, **settings))(*arrays)
    assert errors(quick_jit(ours)(*arrays), expected[:4]).max() < 0.02


def test_a_tpu_gets_splash_attention_for_bfloat16():
    text = lowered("tpu", seq=300, causal=True, window=100, softcap=30.0)
    assert text.count("tpu_custom_call") == 3 and "stablehlo.while" not in text


@pytest.mark.parametrize(
    ("platform", "dtype", "name"),
    [("tpu", jnp.bfloat16, "bf16"), ("cuda", jnp.bfloat16, "bf16"), ("cuda", jnp.float16, "f16")],
)
def test_elsewhere_an_accelerator_gets_a_few_large_16_bit_products(platform, dtype, name):
    """A TPU has no kernel for this head, and no card is here."""
    text = lowered(platform, seq=16384, dim=160, dtype=dtype, causal=True)
    products = re.findall(r"dot_general.*precision = \[DEFAULT, DEFAULT\] : \((.*)\) -> tensor<.*xf32>", text)
    assert len(products) == text.count("dot_general") == 7 and "custom_call" not in text
    for types in products:
        assert re.fullmatch(", ".join([rf"tensor<[\dx]+x\d{{3,}}x\d{{3,}}x{name}>"] * 2), types)


@pytest.fixture
def card(monkeypatch):
    """Puts a card in the machine, on which every kernel passes its check."""
    monkeypatch.setattr(fused, "_is_trusted", lambda *_: True)
    return lambda capability: monkeypatch.setattr(
        fused, "_present", lambda _: SimpleNamespace(compute_capability=capability)
    )


def cudnn_calls(text):
    """Each one's name, settings, layouts and types."""
    return re.findall(r"custom_call @(__cudnn\S+)\(.*?\) (.*)", text.replace(r"seed\22: 42", r"seed\22: 0"))


@pytest.mark.parametrize(("causal", "window"), [(True, 0), (True, 100), (False, 0)])
def test_cudnn_is_called_exactly_as_jax_calls_it(causal, window, card, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo

    card("8.0")
    monkeypatch.setattr(fused_attention_stablehlo, "check_cudnn_version", lambda: 91000)
    theirs = {"is_causal": causal, "local_window_size": (window - 1, 0) if window else None}
    expected = lowered("cuda", jax.nn.dot_product_attention, scale=0.25, implementation="cudnn", **theirs)
    calls = cudnn_calls(lowered("cuda", scale=0.25, causal=causal, window=window))
    assert len(calls) == 2 and calls == cudnn_calls(expected)


@pytest.mark.parametrize(
    ("capability", "changes", "applies"),
    [
        ("8.9", {"seq": 300}, True),
        ("9.0", {"dim": 256}, True),
        ("8.9", {"dim": 256}, False),
        ("7.5", {}, False),
        ("9.0", {"softcap": 30.0}, False),
        ("9.0", {"dtype": jnp.float16}, False),
        ("9.0", {"causal": False, "window": 100}, False),
        ("9.0", {"causal": False, "seq": 300}, False),
    ],
)
def test_where_cudnn_applies(capability, changes, applies, card):
    card(capability)
    assert bool(cudnn_calls(lowered("cuda", **{"causal": True} | changes))) == applies


@dataclass(frozen=True)
class StandIn:
    """A device's kernel, which may have a fault."""

    how: Settings
    fault: str | None

    name = "the stand-in"

    def forward(self, q, k, v):
        if self.fault == "no plan for this length" and q.shape[1] > 1024:
            raise RuntimeError(self.fault)
        out, lse = self._blocked(self.fault == "window").forward(q, k, v, jnp.full((len(q), 2), -jnp.inf))
        return out.astype(q.dtype), lse

    def backward(self, *arrays):
        dq, dk, dv = self._blocked(0).backward(*arrays)
        return dq, dk * jnp.nan if self.fault == "gradient" else dk, dv

    def _blocked(self, wider):
        return Blocked(self.how._replace(window=self.how.window + wider), 512)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, None),
        ("window", "wrong by"),
        ("gradient", "wrong by nan"),
        ("no plan for this length", "no plan"),
    ],
)
def test_a_kernel_that_fails_on_the_device_is_not_trusted(fault, message):
    kernel = fused.Fused(StandIn(Settings(0.1, True, 4096, None, jnp.bfloat16), fault))
    check = kernel, ((8000, 2, 16), (8000, 1, 16), (8000, 1, 16)), jax.devices()[0]
    if fault is None:
        assert fused._is_trusted(*check)
        return
    with pytest.warns(RuntimeWarning, match=f"the stand-in failed its check: .*{message}"):
        assert not fused._is_trusted(*check)
