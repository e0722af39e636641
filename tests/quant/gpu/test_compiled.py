"""The kernels as the real GPU compiler builds them. docs/gpu.md says what to install."""

import functools
import re

import numpy as np
import pytest

from tests.quant.gpu import compiler, ptx
from tests.quant.reference import normal, random_weight, relative_error
from tljax.quant.kernels.pallas import cards, tiling
from tljax.quant.kernels.pallas.decoders import DECODERS

pytestmark = pytest.mark.cuda_compiler

# Thread blocks take several groups of rows, and the last is ragged. k takes two steps that overlap, and
# ends in an odd block.
N = 4300
K = {"Q4_K": 3840, "Q6_K": 3840, "Q5_0": 2016, "Q8_0": 2016, "Q5_K": 3840, "Q4_0": 2016}
MAIN_CARDS = [sm for sm in cards.capabilities(insist=True) if sm in (75, 80, 89, 90)]
DECODE_STEP, WIDE_GRADIENT = ("decode step",), ("gradient", "Q4_K", 16, 8192, 4096)
EXPERTS = ("experts", "Q4_K", 1), ("experts", "Q6_K", 128), ("experts", "Q4_K", 128, "bf16")
# No other program has this many rows, since a kernel that was compiled before prints no PTX.
HALF = {sm: ("forward", "Q4_K", 3, N, K["Q4_K"], "f16" if sm == 75 else "bf16") for sm in MAIN_CARDS}

KERNELS = [(sm, type, 1, N, k) for sm in cards.capabilities(insist=True) for type, k in K.items()]
KERNELS += [(sm, type, 8, N, k) for sm in MAIN_CARDS for type, k in K.items()]
KERNELS += [(90, type, m, N, K[type]) for m, type in enumerate(DECODERS, start=2)]
KERNELS += [(90, type, 1, 2048, 2048) for type in DECODERS]
# Threads left over, within a warp and across warps.
KERNELS += [
    (90, "Q4_K", 1, 5, 256),
    (90, "Q6_K", 2, 20, 256),
    (90, "Q5_0", 1, 3, 32),
    (90, "Q8_0", 3, 40, 96),
    (90, "Q4_0", 2, 3, 32),
]


def by_card(cases):
    """A card's programs are compiled together, so `--dist loadgroup` should give its tests to one worker."""
    return [pytest.param(*case, marks=pytest.mark.xdist_group(f"sm_{case[0]}")) for case in cases]


@pytest.fixture(autouse=True)
def _compile_afresh(monkeypatch):
    """The compiler prints the PTX, and a program from the cache would print none."""
    monkeypatch.setenv("JAX_ENABLE_COMPILATION_CACHE", "false")


@functools.cache
def compiled_for(sm):
    programs = [("forward", *sizes) for card, *sizes in KERNELS if card == sm]
    programs += EXPERTS * (sm == 90)
    return compiler.compile_all(
        sm, programs + ([DECODE_STEP, WIDE_GRADIENT, HALF[sm]] if sm in MAIN_CARDS else [])
    )


def assert_lean(code, sm):
    assert re.search(rf"\.target sm_{sm}\D", code)
    assert set(compiler.spilled_bytes(code)) == {0}
    loads = set(re.findall(r"\bld\.(?!param|shared)(?:global\.)?(\S+)", code))
    assert loads and loads <= {"v4.b32", "v2.b64"}


@pytest.mark.parametrize(("sm", "type", "m", "n", "k"), by_card(KERNELS))
def test_kernel_has_no_spills_and_only_16_byte_loads(sm, type, m, n, k):
    report, (code,) = compiled_for(sm)["forward", type, m, n, k]
    assert_lean(code, sm)
    assert report["kernel calls"] == 1
    assert report["scratch bytes"] <= 4 * m * (n + 16) + 1024


@pytest.mark.parametrize(
    ("sm", "type", "m", "n", "k"), by_card(case for case in KERNELS if case[0] in MAIN_CARDS)
)
def test_generated_code_agrees_with_gguf(sm, type, m, n, k):
    _, (code,) = compiled_for(sm)["forward", type, m, n, k]
    (q, w), x = random_weight(type, n, k), normal(m, k)
    chosen = tiling.choose(q.spec, compiler.CARDS[sm][1])
    out = np.full((m, 16 * len(q.data)), np.nan, np.float32)
    groups = np.arange(out.shape[1]) // chosen.rows
    first_and_last = [0, groups[-1] % chosen.thread_blocks]

    ptx.run(code, [np.array(q.data), x, out], first_and_last)

    theirs = np.isin(groups % chosen.thread_blocks, first_and_last)
    assert np.isnan(out[:, ~theirs]).all()
    assert relative_error(out[:, :n][:, theirs[:n]], x @ w[theirs[:n]].T) < 1e-6


@pytest.mark.parametrize("sm", by_card([sm] for sm in MAIN_CARDS))
def test_few_rows_in_16_bits_take_the_kernel(sm):
    report, (code,) = compiled_for(sm)[HALF[sm]]
    assert_lean(code, sm)
    assert report["kernel calls"] == 1


@pytest.mark.parametrize("sm", by_card([sm] for sm in MAIN_CARDS))
def test_whole_decode_step(sm):
    report, kernels = compiled_for(sm)[DECODE_STEP]
    assert report["kernel calls"] == 2 * 7 + 1
    assert {re.search(r"\.entry qmatmul_(\w{4})", code)[1].upper() for code in kernels} == set(DECODERS)
    for code in kernels:
        assert_lean(code, sm)


@pytest.mark.parametrize("sm", by_card([sm] for sm in MAIN_CARDS))
def test_many_rows_and_their_gradient_never_hold_the_dense_weight(sm):
    report, _ = compiled_for(sm)[WIDE_GRADIENT]
    n, k = WIDE_GRADIENT[-2:]
    assert report["scratch bytes"] < 4 * n * k / 2


@pytest.mark.parametrize(
    ("sm", "program", "fused"), [(90, EXPERTS[0], 1), (90, EXPERTS[1], 0), (90, EXPERTS[2], 0)]
)
def test_experts_and_their_gradient_never_hold_the_dense_stack(sm, program, fused):
    report, _ = compiled_for(sm)[program]
    assert report["kernel calls"] == fused
    assert report["scratch bytes"] < 4 * 32 * 512 * 1024 / 2
