"""Each of the 116 functions, called once and compared with NumPy or with values worked out by hand."""

import inspect
import json
import re
from pathlib import Path

import gguf
import numpy as np
import pytest

import tljax as tl
from tljax import ffi

A = np.array([[1.5, -2.0, 3.0], [4.0, 0.5, -6.0]], np.float32)
B = np.array([[1.5, 4.0, -2.0], [3.0, 2.0, 5.0]], np.float32)
POSITIVE = np.abs(A)
BIG = np.array([[2**40 + 1, -3], [5, -(2**62)]])
IMAGE = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
ROW = np.array([1.0, 2.0, 3.0], np.float32)
ANGLES = np.outer(np.arange(3), [1, 0.1])
TOKEN = np.array([[1.0, 0.0, 0.0, 1.0]], np.float32)
X = np.linspace(-1, 1, 512, dtype=np.float32).reshape(2, 256)


def f32(values):
    return np.array(values, np.float32)


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def normalized(x, axis, center=True):
    x = x - x.mean(axis, keepdims=True) if center else x
    return x / np.sqrt((x * x).mean(axis, keepdims=True) + 0.5)


def quantized_case(type):
    raw = tl.quantize(np.random.default_rng(0).standard_normal((3, 256), np.float32), type).to_bytes()
    return (X, raw.ravel(), 3, 256), X @ gguf.dequantize(raw, gguf.GGMLQuantizationType[type]).T


def is_standard_normal(draws):
    return draws.shape == (50, 40) and abs(draws.mean()) < 0.15 and abs(draws.std() - 1) < 0.15


# name: (arguments, with arrays standing for handles; the result, or the first argument's new value)
CASES = {
    "new": (([1, 2, 3, 4], 2, [2, 2]), f32([[1, 2], [3, 4]])),
    "new_i64": ((BIG.ravel().tolist(), 2, [2, 2]), BIG),
    "zeros": ((2, [2, 3], False), np.zeros_like(A)),
    "ones": ((2, [2, 3], True), np.ones_like(A)),
    "randn": ((2, [50, 40], False), is_standard_normal),
    "randn_debug": ((2, [50, 40], 7, False), is_standard_normal),
    "from_i64": (([2**40, 2, 3], 2), np.array([2**40, 2])),
    "from_i64_array": (([-1, 2], 2), np.array([-1, 2])),
    "from_u8": ((b"\x01\xff", 2), np.array([1, 255], np.uint8)),
    "from_vec_u8": (([1, 255], 2), np.array([1, 255], np.uint8)),
    "from_u8_labels": ((b"\x01\xff", 2), np.array([1, 255])),
    "dim": ((A, 1), 3),
    "shape": ((A, 0), 2),
    "len": ((A,), 6),
    "get_shape": ((A,), f32([2, 3])),
    "device_id": ((A,), 0),
    "get_f32": ((A, 4), 0.5),
    "get": ((BIG, 1), -3.0),
    "get_i64": ((BIG, 0), 2**40 + 1),
    "item": ((A,), 1.5),
    "item_i64": ((A,), 1),
    "get_f32_md": ((A, 1, 2), -6.0),
    "get_i64_md": ((BIG, 1, 1), -(2**62)),
    "set_f32": ((A, 4, 9.0), changed(A, (1, 1), 9)),
    "set_f32_md": ((BIG, [1, 0], 2, 7.9), changed(BIG, (1, 0), 7)),
    "add": ((A, ROW), A + ROW),
    "sub": ((A, B), A - B),
    "mul": ((A, B), A * B),
    "div": ((A, B), A / B),
    "pow": ((POSITIVE, B), POSITIVE**B),
    "rem": ((A, B), np.fmod(A, B)),
    "matmul": ((A, B.T), A @ B.T),
    "neg": ((A,), -A),
    "abs": ((A,), POSITIVE),
    "relu": ((A,), np.maximum(A, 0)),
    "sigmoid": ((A,), 1 / (1 + np.exp(-A))),
    "tanh": ((A,), np.tanh(A)),
    "gelu": ((A,), A / 2 * (1 + np.tanh(0.7978846 * (A + 0.044715 * A**3)))),
    "silu": ((A,), A / (1 + np.exp(-A))),
    "exp": ((A,), np.exp(A)),
    "log": ((POSITIVE,), np.log(POSITIVE)),
    "sin": ((A,), np.sin(A)),
    "cos": ((A,), np.cos(A)),
    "tan": ((A,), np.tan(A)),
    "sqrt": ((POSITIVE,), np.sqrt(POSITIVE)),
    "add_scalar": ((A, 2.5), A + 2.5),
    "sub_scalar": ((A, 2), A - 2),
    "mul_scalar": ((A, np.float32(3)), A * 3),
    "div_scalar": ((A, 4.0), A / 4),
    "pow_scalar": ((A, 3.0), A**3),
    "scale": ((A, -0.5), A * -0.5),
    "clamp": ((A, -1.0, 2.0), A.clip(-1, 2)),
    "sum": ((A,), f32([1])),
    "mean": ((A,), f32([1 / 6])),
    "max": ((A,), f32([4])),
    "min": ((A,), f32([-6])),
    "sum_dim": ((ROW, 0, False), f32([6])),
    "mean_dim": ((A, 0, True), A.mean(0, keepdims=True)),
    "max_dim": ((A, 1, False), A.max(1)),
    "min_dim": ((A, 1, True), A.min(1, keepdims=True)),
    "argmax": ((A, -1, True), f32([[2], [0]])),
    "argmin": ((A, 0, False), f32([0, 0, 1])),
    "softmax": ((A, 0), np.exp(A) / np.exp(A).sum(0)),
    "sample": ((A, 0.0, 0.9), f32([3])),
    "to_f32": ((BIG,), f32(BIG)),
    "to_i64": ((f32([2.0**40, -1.9]),), np.array([2**40, -1])),
    "to_device": ((A, 1), A),
    "reshape": ((A, [3, -1], 2), A.reshape(3, 2)),
    "reshape_new": ((A, [6, 99], 1), A.ravel()),
    "reshape_dims": ((BIG, [4], 1), BIG.ravel()),
    "transpose": ((A, 0, 1), A.T),
    "contiguous": ((A,), A),
    "narrow": ((A, 1, 1, 2), A[:, 1:]),
    "slice": ((A, 1, 1, 1), A[:, 1:2]),
    "cat": ((A, B, 0), np.vstack([A, B])),
    "cat_i64": ((BIG, BIG, 1), np.hstack([BIG, BIG])),
    "tril": ((A, 1), np.tril(A, 1)),
    "repeat_interleave": ((A, 2, 1), A.repeat(2, 1)),
    "conv2d": (
        (IMAGE, np.ones((1, 1, 2, 2), np.float32), f32([100]), 2, 1, 3, 1),
        f32([[[[110, 109], [106, 105]]]]),
    ),
    "batch_norm": ((A, 0 * ROW, ROW, ROW, -ROW, True, 0.1, 0.5), normalized(A, 0) * ROW - ROW),
    "layer_norm": ((A, None, ROW, 0.5), normalized(A, 1) + ROW),
    "rms_norm": ((A, ROW, 0.5), normalized(A, 1, center=False) * ROW),
    "max_pool2d": ((IMAGE, 2, 3, 1), f32([[[[0, 3], [12, 15]]]])),
    "avg_pool2d": ((IMAGE, 2, 3, 1), f32([[[[0, 5], [20, 50]]]]) / 4),
    "dropout": ((A, 0.5, False), A),
    "embedding": ((A, f32([1, 0, -1]), -1, False, True), f32([A[1], A[0], 0 * ROW])),
    "cross_entropy": ((A, np.array([2, -1])), f32([np.log(np.exp(A[0]).sum()) - 3])),
    "eq": ((f32([1, 0, np.inf, 0]), f32([1, 5e-7, np.inf, 2e-6])), f32([1, 1, 1, 0])),
    "neq": ((f32([1, 0, np.nan, 0]), f32([1, 5e-7, np.nan, 2e-6])), f32([0, 0, 1, 1])),
    "lt": ((A, B), f32(A < B)),
    "le": ((A, B), f32(A <= B)),
    "gt": ((A, B), f32(A > B)),
    "ge": ((A, B), f32(A >= B)),
    "add_assign": ((A, ROW), A + ROW),
    "sub_assign": ((A, B), A - B),
    "mul_assign": ((A, B), A * B),
    "div_assign": ((A, B), A / B),
    "mod_assign": ((A, B), np.fmod(A, B)),
    "add_assign_scalar_f32": ((A, 2.0), A + 2),
    "sub_assign_scalar_f32": ((A, 2.0), A - 2),
    "mul_assign_scalar_f32": ((A, 2.0), A * 2),
    "div_assign_scalar_f32": ((A, 2.0), A / 2),
    "mod_assign_scalar_f32": ((A, 4.0), np.fmod(A, 4)),
    "replace_data": ((A, BIG), BIG),
    "rope_new_cos": ((4, 3, 100.0), f32(np.cos(ANGLES))),
    "rope_new_sin": ((4, 3, 100.0), f32(np.sin(ANGLES))),
    "apply_rope": (
        (TOKEN, TOKEN, f32(np.cos(ANGLES)), f32(np.sin(ANGLES)), 2),
        f32([[np.cos(2), -np.sin(0.2), np.sin(2), np.cos(0.2)]]),
    ),
    "new_causal_mask": ((2,), f32([[0, -np.inf], [0, 0]])),
    "grad": ((A,), np.zeros_like(A)),
    "detach": ((A,), A),
    "mul_mv_q4_k": lambda: quantized_case("Q4_K"),
    "mul_mv_q6_k": lambda: quantized_case("Q6_K"),
}
CALLED_FOR_EFFECT = ["enable_grad", "backward", "free", "debug_reset_counters"]


def function(name):
    return getattr(ffi, f"tl_cuda_{name}")


def test_the_listed_names_are_the_116_that_are_exported():
    listed = sorted(f"tl_cuda_{name}" for name in [*CASES, *CALLED_FOR_EFFECT])
    assert len(listed) == 116
    assert listed == sorted(name for name in ffi.__all__ if name.startswith("tl_cuda_"))


@pytest.mark.parametrize("name", CASES)
def test_result(name):
    arguments, expected = CASES[name]() if callable(CASES[name]) else CASES[name]
    arguments = [ffi.make_tensor(each) if isinstance(each, np.ndarray) else each for each in arguments]
    ffi.seed(0)
    with ffi.strict():
        result = function(name)(*arguments)
    if isinstance(expected, int | float):
        assert (type(result), result) == (type(expected), expected)
        return
    result = np.asarray(arguments[0] if result is None else result)
    if callable(expected):
        assert expected(result)
    elif expected.dtype == np.float32:
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


def test_functions_called_for_their_effect():
    enable_grad, backward, free, reset_counters = map(function, CALLED_FOR_EFFECT)
    w = ffi.make_tensor(A)
    enable_grad(w)
    backward(w)
    np.testing.assert_array_equal(w.grad, np.ones_like(A))
    reset_counters()
    free(w)
    assert ffi.counters() == {"make": 0, "acquire": 0, "release": 1}


def test_parameters_are_those_of_the_source(shared_cases):
    source = (shared_cases.parent / "spec" / "ffi_surface.txt").read_text(encoding="utf-8")
    declared = {
        name: re.findall(r"\b_?(\w+): ", parameters)
        for name, parameters in re.findall(r"fn (tl_cuda_\w+)\((.*?)\)", source, re.DOTALL)
    }
    for kind, name in re.findall(r"ffi_(unary|binary)_op!\((\w+)", source):
        declared[name] = ["t"] if kind == "unary" else ["a", "b"]
    assert len(declared) == 116
    assert {name: list(inspect.signature(getattr(ffi, name)).parameters) for name in declared} == declared


def to_argument(argument):
    if not isinstance(argument, dict):
        return argument
    new = ffi.tl_cuda_new_i64 if argument["dtype"] == "i64" else ffi.tl_cuda_new
    return new(argument["tensor"], len(argument["shape"]), argument["shape"])


def assert_matches(result, expected, case):
    actual = np.asarray(result).ravel()
    assert len(actual) == len(expected), case["source"]
    known = [i for i, value in enumerate(expected) if value is not None]
    wanted = f32([float(expected[i]) for i in known])
    np.testing.assert_allclose(actual[known], wanted, rtol=0, atol=case["atol"], err_msg=case["source"])


def check_outside_case(case):
    arguments = list(map(to_argument, case["args"]))
    # The vectors leave out the rank or count that goes with a list of sizes.
    if case["fn"] in ("new", "ones"):
        at = 1 if case["fn"] == "new" else 0
        arguments.insert(at, len(arguments[at]))
    elif case["fn"] == "reshape":
        arguments.append(len(arguments[-1]))
    gradients = case.get("grad_of_sum") or case.get("grad_of_sum_of_squares") or {}
    for position in gradients:
        ffi.tl_cuda_enable_grad(arguments[int(position)])
    result = function(case["fn"])(*arguments)
    if "result_arg" in case:
        result = arguments[case["result_arg"]]
    if "expect_shape" in case:
        assert list(result.shape) == case["expect_shape"], case["source"]
    if "expect" in case:
        assert_matches(result, case["expect"], case)
    if gradients:
        ffi.tl_cuda_backward(ffi.tl_cuda_sum(result if "grad_of_sum" in case else result * result))
    for position, expected in gradients.items():
        assert_matches(ffi.tl_cuda_grad(arguments[int(position)]), expected, case)


def test_outside_cases(shared_cases):
    cases = json.loads((shared_cases / "tl_cases.json").read_text())
    assert cases
    with ffi.strict():
        for case in cases:
            check_outside_case(case)


def test_the_manual_maps_every_function_to_a_pure_op():
    manual = (Path(__file__).parents[2] / "docs" / "handles.md").read_text(encoding="utf-8")
    section = manual.split("## From flat functions to pure ops")[1].split("\n## ")[0]
    first_column = "".join(re.findall(r"^\|(.*?)\|", section, re.MULTILINE))
    assert sorted(re.findall(r"`(\w+)`", first_column)) == sorted([*CASES, *CALLED_FOR_EFFECT])
