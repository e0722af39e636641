import itertools
import subprocess

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import tljax.quant
from tests.llm.tiny_models import even_imatrix, tiny_model, write_tiny_model
from tljax.llm.files import Tensor, open_model, write_gguf
from tljax.quant.formats import FORMATS
from tljax.quant.grids import grid
from tljax.quant.quantizer import WRITABLE, encode, encoding, threads
from tljax.quant.quantizer.schemes import SCHEMES

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# Relative RMS error on normally distributed weights: ggml's own, rounded down.
GGML_ERROR = {
    "Q4_0": 0.085,
    "Q4_1": 0.077,
    "Q5_0": 0.042,
    "Q5_1": 0.037,
    "Q8_0": 0.0053,
    "Q2_K": 0.29,
    "Q3_K": 0.15,
    "Q4_K": 0.071,
    "Q5_K": 0.036,
    "Q6_K": 0.0177,
    "IQ4_NL": 0.076,
    "IQ4_XS": 0.0765,
}
BLOCK_TYPES = list(GGML_ERROR)
GRID_TYPES = ["IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS"]
READ_ONLY = ["IQ1_S", "IQ1_M"]
# A grid has no zero and no point of equal large values, and MXFP4's scales are powers of two.
FINE_TYPES = [type for type in WRITABLE if type not in (*GRID_TYPES, "MXFP4")]
# The types that the gguf package can write, which it does exactly as ggml.
SIMPLE_TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def decode(raw, type):
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[type]).astype(np.float64)


def round_trip(w, type):
    return decode(encode(w, type), type)


def error(decoded, w):
    return np.linalg.norm(decoded.reshape(w.shape) - w) / np.linalg.norm(w.astype(np.float64))


def distributions(shape):
    random = np.random.default_rng(1)
    bell = random.standard_normal(shape)
    samples = {
        "normal": bell * 0.02,
        "uniform": random.uniform(-1, 1, shape),
        "heavy tails": random.standard_t(3, shape),
        "positive": np.abs(bell),
        "near one": 1 + 0.1 * bell,
        "near minus one": -1 + 0.1 * bell,
        "sparse": bell * (random.random(shape) < 0.1),
        "subnormal scales": bell * 1e-4,
        "scales of a few steps": bell * 1e-6,
        "large": bell * 1e4,
    }
    return {name: w.astype(np.float32) for name, w in samples.items()}


def test_every_block_format_is_tested():
    assert {*BLOCK_TYPES, *GRID_TYPES, "MXFP4", *READ_ONLY} == {
        name for name, fmt in FORMATS.items() if not fmt.is_float
    }


@pytest.mark.parametrize("type", READ_ONLY)
def test_formats_that_are_only_read_are_refused(type):
    with pytest.raises(ValueError, match=f"reads {type} but cannot quantize to it; it writes .*Q4_K"):
        tljax.quant.quantize(normal(2, 256), type.lower())


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_error_on_normal_weights_is_below_ggmls(type):
    w = normal(64, 512) * 0.02
    assert error(round_trip(w, type), w) < GGML_ERROR[type]


@pytest.mark.parametrize("type", SIMPLE_TYPES)
def test_error_is_below_the_gguf_packages_on_any_distribution(type):
    for name, w in distributions((32, 256)).items():
        theirs = decode(gguf.quantize(w, gguf.GGMLQuantizationType[type]), type)
        assert error(round_trip(w, type), w) < error(theirs, w), name


@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_error_stays_small_on_any_distribution(type):
    # No scale is finer than float16's least step, and IQ4's levels lie about 13 steps apart.
    floor = 2.0**-24 * (13 if type.startswith("IQ4") else 1) / 12**0.5
    for name, w in distributions((8, 256)).items():
        assert error(round_trip(w, type), w) < 1.5 * GGML_ERROR[type] + floor / w.std(), name


@pytest.mark.parametrize("type", ["F32", "F16", "BF16"])
def test_float_types_round_to_nearest(type):
    w = normal(5, 7)
    expected = gguf.quantize(w, gguf.GGMLQuantizationType[type])
    assert encode(w, type).tobytes() == expected.tobytes()


@pytest.mark.parametrize("type", [*FINE_TYPES, "MXFP4"])
def test_zeros_stay_zero(type):
    w = normal(4, 512)
    w[0] = 0
    w[1, :256] = -0.0
    w[2, 64:96] = 0
    assert not round_trip(w, type)[w == 0].any()


@pytest.mark.parametrize("type", FINE_TYPES)
def test_constants_and_lone_values_survive(type):
    values = np.float32([1, -1, 0.05, -0.3, 77, -6e4])[:, None]
    for w in (values * np.ones((1, 256), np.float32), values * np.eye(1, 256, 37, np.float32)):
        misses = np.abs(round_trip(w, type) - w) / np.abs(values)
        assert misses.max() < (0.01 if type.startswith(("IQ4", "BF")) else 0.002)


@pytest.mark.parametrize("type", [*BLOCK_TYPES, *GRID_TYPES, "MXFP4"])
@pytest.mark.parametrize("size", [1e-9, 1e-20, 1e-42])
def test_weights_too_small_for_float16_become_zero(type, size):
    assert np.abs(round_trip(normal(2, 256) * np.float32(size), type)).max() <= 10 * size


@pytest.mark.parametrize("type", [*BLOCK_TYPES, *GRID_TYPES, "F16"])
@pytest.mark.parametrize("size", [1e10, -1e10, 3e38, -3e38, 1e300])
def test_weights_too_large_for_float16_are_refused(type, size):
    w = normal(2, 256).astype(np.float64)
    w[1, 40] = size
    with pytest.raises(ValueError, match=f"too large for {type}"):
        encode(w, type)


@pytest.mark.parametrize("type", WRITABLE)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_are_refused(type, bad):
    for dtype in (np.float32, np.float16, jnp.bfloat16):
        for where in (np.s_[1, 200], np.s_[:]):
            w = normal(2, 256).astype(dtype)
            w[where] = bad
            with pytest.raises(ValueError, match="NaN or infinity"):
                encode(w, type)


@given(arrays(np.float32, (1, 256), elements=st.floats(-3e4, 3e4, width=32)))
def test_no_weight_lands_far_away(w):
    for type in BLOCK_TYPES:
        bound = 4 * GGML_ERROR[type] * np.abs(w).max() + 1e-6
        assert np.abs(round_trip(w, type) - w).max() <= bound, type


@pytest.mark.parametrize("type", ["Q4_0", "Q5_0", "Q8_0"])
def test_weights_that_ggml_has_already_rounded_are_kept(type):
    w = decode(gguf.quantize(normal(16, 256), gguf.GGMLQuantizationType[type]), type)
    np.testing.assert_array_equal(round_trip(w, type), w)


@pytest.mark.parametrize("stored", [np.float32, jnp.bfloat16])
def test_weights_that_were_trained_for_q4_0_get_their_levels_back(stored):
    random = np.random.default_rng(0)
    tops = random.integers(1, 9, (512, 1))  # Many blocks do not reach the outermost level.
    levels = random.integers(-tops, np.minimum(tops, 7) + 1, (512, 32))
    w = (levels * np.float16(random.normal(0, 0.004, (512, 1))).astype(np.float32)).astype(stored)
    w = w.reshape(-1, 256)
    back = round_trip(w, "Q4_0")
    np.testing.assert_allclose(back, w.astype(np.float32), rtol=2**-8, atol=1e-6)
    assert (back.astype(stored) == w).mean() > 0.99


def test_mxfp4_is_closer_than_the_gguf_packages_and_keeps_what_that_rounded():
    for name, w in distributions((32, 256)).items():
        theirs = decode(gguf.quantize(w, gguf.GGMLQuantizationType.MXFP4), "MXFP4")
        assert error(round_trip(w, "MXFP4"), w) <= error(theirs, w), name
        np.testing.assert_array_equal(round_trip(theirs, "MXFP4"), theirs, name)


@pytest.mark.parametrize("type", GRID_TYPES)
def test_no_signed_point_of_a_grid_is_closer_than_the_chosen_one(type):
    w = normal(1, 256)
    got, points = round_trip(w, type)[0], grid(type).astype(np.float64)
    group = SCHEMES[type].group_size
    # The scale of a group is the one under which its values are points of the grid.
    scale = next(
        own
        for own in np.abs(got[0]) / np.unique(points)
        if all(
            np.isclose(points, np.abs(run) / own).all(1).any()
            for run in got[:group].reshape(-1, points.shape[1])
        )
    )
    signs = np.array(list(itertools.product((1, -1), repeat=8)))
    signs = signs[signs.prod(1) > 0] if SCHEMES[type].has_parity else signs
    runs = (w[0, :8] * signs).reshape(len(signs), -1, 1, points.shape[1])
    least = np.square(runs - scale * points).sum(-1).min(-1).sum(-1).min()
    assert np.square(got[:8] - w[0, :8]).sum() == pytest.approx(least, rel=1e-4)
    assert not round_trip(0 * w, type).any()


def test_q8_0_avoids_the_code_that_ggml_cannot_negate():
    blocks = encode(normal(64, 256), "Q8_0").reshape(-1, 34)
    assert blocks[:, 2:].view(np.int8).min() == -127


@pytest.mark.parametrize("type", WRITABLE)
def test_empty_matrices(type):
    assert encode(np.zeros((0, 256)), type).shape == (0, FORMATS[type].row_bytes(256))
    assert encode(np.zeros((3, 0)), type).shape == (3, 0)


@pytest.mark.parametrize("type", WRITABLE)
def test_bytes_do_not_depend_on_chunks_or_threads(type, monkeypatch):
    w = np.concatenate(list(distributions((2, 512)).values()))
    whole = encode(w, type)
    np.testing.assert_array_equal(encode(w[3:4, :256], type), whole[3:4, : whole.shape[1] // 2])
    monkeypatch.setattr(encoding, "_CHUNK", 1024)
    monkeypatch.setattr(encoding, "_LEAST_SHARE", 256)
    for count in (1, 3):
        monkeypatch.setattr(threads, "count", lambda count=count: count)
        np.testing.assert_array_equal(encode(w, type), whole)


def test_an_error_on_another_thread_reaches_the_caller():
    w = np.zeros((2048, 256), np.float32)
    w[-1, -1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        encode(w, "Q8_0")


@pytest.mark.parametrize("type", ["Q4_K", "Q5_0", "F16"])
def test_any_float_array_gives_the_same_bytes_and_is_left_unchanged(type):
    w = np.round(normal(3, 256) * 16) / 16  # exact in bfloat16
    w.setflags(write=False)
    strided = np.repeat(w, 2, axis=1)[:, ::2]
    casts = [w.astype(dtype) for dtype in (np.float64, np.float16, jnp.bfloat16, ">f4")]
    for same in (*casts, np.asfortranarray(w), strided, jnp.asarray(w), w.tolist()):
        np.testing.assert_array_equal(encode(same, type.lower()), encode(w, type))


@pytest.mark.parametrize(
    ("w", "type", "kind", "message"),
    [
        (np.zeros((2, 256), np.int32), "Q4_K", TypeError, "float weights, got int32"),
        (np.zeros((2, 256), np.complex64), "Q4_K", TypeError, "float weights, got complex64"),
        (np.zeros(256), "Q4_K", ValueError, r"matrix \[n, k\], got shape \(256,\)"),
        (np.zeros((2, 2, 256)), "Q4_K", ValueError, "got shape"),
        (np.zeros((4, 576)), "Q4_K", ValueError, "multiple of 256 values, got 576"),
        (np.zeros((2, 256)), "Q7_K", ValueError, "unknown weight type 'Q7_K'"),
    ],
)
def test_bad_arguments(w, type, kind, message):
    with pytest.raises(kind, match=message):
        encode(w, type)


def test_traced_weights_are_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: tljax.quant.quantize(w, "Q8_0"))(np.zeros((2, 32), np.float32))


@pytest.fixture(scope="module")
def samples_file(smollm_folder, tmp_path_factory):
    """A model whose matrices are pieces of SmolLM2's, and generated weights of awkward distributions."""
    real = open_model(smollm_folder).tensors
    metadata, tensors = tiny_model(layers=3, width=256, ffn_width=256, kv_heads=4)
    generated = iter(distributions((256, 256)).values())
    for name, tensor in tensors.items():
        if len(tensor.shape) == 2:
            w = next(generated, None) if name.startswith(("blk.1.", "blk.2.")) else None
            if w is None:
                w = real[name.replace("blk.", "blk.1")].to_array().ravel()[: np.prod(tensor.shape)]
            tensors[name] = Tensor.from_array(name, w.reshape(tensor.shape))
    path = tmp_path_factory.mktemp("samples") / "samples.gguf"
    write_gguf(path, metadata, tensors)
    return path


@pytest.mark.reference
@pytest.mark.parametrize("type", BLOCK_TYPES)
def test_error_is_below_llama_quantizes_on_every_matrix(type, samples_file, llama_cpp, tmp_path):
    out = tmp_path / "theirs.gguf"
    command = [llama_cpp("llama-quantize"), "--pure", samples_file, out, type, "1"]
    subprocess.run(command, check=True, capture_output=True)
    theirs = open_model(out).tensors
    for name, tensor in open_model(samples_file).tensors.items():
        if len(tensor.shape) == 2:
            w = tensor.to_array()
            assert theirs[name].type == type
            assert error(round_trip(w, type), w) < error(decode(theirs[name].read(), type), w), name


@pytest.mark.reference
@pytest.mark.parametrize("type", GRID_TYPES)
def test_a_grid_s_error_is_below_llama_quantizes(type, llama_cpp, tmp_path):
    source = write_tiny_model(tmp_path / "source.gguf", layers=1, width=256, ffn_width=256)
    matrices = {name: t for name, t in open_model(source).tensors.items() if "ffn_" in name and t.shape[1:]}
    # IQ2_M is the mix of the format IQ2_S.
    options = "--pure", "--imatrix", even_imatrix(source), source, tmp_path / "out.gguf"
    mix = "IQ2_M" if type == "IQ2_S" else type
    subprocess.run([llama_cpp("llama-quantize"), *options, mix, "1"], check=True, capture_output=True)
    theirs = open_model(tmp_path / "out.gguf").tensors
    for name, tensor in matrices.items():
        w = tensor.to_array()
        assert theirs[name].type == type
        assert error(round_trip(w, type), w) < error(decode(theirs[name].read(), type), w), name
