"""What a LoRA step on a large model becomes on accelerators."""

import re

import pytest

from tests.quant.gpu import steps


def total(report):
    return report["weights"] + report["gradient"] + report["scratch"]


@pytest.mark.cuda_compiler
@pytest.mark.parametrize("step", steps.SHORT, ids=str)
def test_4096_tokens_fit_in_torchtune_s_memory_with_16_bit_products(step):
    report = steps.measure(step)
    assert report["weights"] + report["scratch"] <= 7.4 * 2**30
    # The layers have 7.0 billion weights. Each is used three times, but for the last of a recomputed layer.
    assert report["16-bit"] > 2.7 * 6.97e9 * 4094
    assert report["wider"] == 0


@pytest.mark.cuda_compiler
@pytest.mark.parametrize("step", steps.LONG, ids=str)
def test_32768_tokens_fit_in_24_gb(step):
    assert total(steps.measure(step)) <= 24e9


@pytest.mark.cuda_compiler
def test_a_32b_model_fits_eight_cards_of_16_gb():
    report = steps.measure(steps.SPLIT)
    assert total(report) + 2 * report["gradient"] <= 15e9  # with Adam's moments


def tpu_products(mode):
    """For one layer and the head: each matrix product's operand types, precision and sides."""
    vocabulary, width, hidden, _, *heads = steps.SIZES["Llama 3 8B"]
    arguments = steps.abstract_arguments((vocabulary, width, hidden, 1, *heads), mode, 2, 2048)
    text = steps.gradient.trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()
    for line in re.findall(r"stablehlo\.dot_general.*", text):
        *operands, result = (found.split("x") for found in re.findall(r"tensor<(\w+)>", line))
        if operands[0][:-2] == operands[1][:-2] == result[:-1]:  # One sum for each pair of rows.
            continue
        sides = [int(side) for operand in operands for side in operand[:-1]]
        yield (
            {operand[-1] for operand in operands},
            re.findall(r"DEFAULT|HIGHEST|HIGH|algorithm", line),
            sides,
        )


def test_a_tpu_gets_bfloat16_products_at_default_precision_that_fill_its_unit():
    found = list(tpu_products("bf16"))
    assert all(types == {"bf16"} and set(precision) <= {"DEFAULT"} for types, precision, _ in found)
    # Attention's have batch axes, and the adapter's have its rank as a side.
    with_weights = [sides for *_, sides in found if len(sides) == 4 and 16 not in sides]
    assert {1024, 4096, 14336} < {side for sides in with_weights for side in sides}
    assert min(map(min, with_weights)) >= 1024


def test_a_tpu_gets_wide_slabs_in_float32_too():
    with_weights = [sides for *_, sides in tpu_products("f32") if len(sides) == 4 and 16 not in sides]
    assert min(map(min, with_weights)) >= 128
