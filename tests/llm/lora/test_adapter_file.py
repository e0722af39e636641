from dataclasses import replace

import gguf
import numpy as np
import pytest

from tests.llm.lora.runs import assert_trees_close, products, random_adapter
from tljax.llm import LowRank, lora
from tljax.llm.files import Tensor, read_gguf, write_gguf

Q = "blk.0.attn_q.weight"


def test_round_trip_and_what_the_gguf_package_reads(model, tmp_path):
    adapter, path = random_adapter(model), tmp_path / "adapter.gguf"
    lora.save(path, adapter, model)
    assert_trees_close(lora.load(path, model), adapter, 0)
    reader = gguf.GGUFReader(path)
    alpha = reader.fields["adapter.lora.alpha"]
    assert (alpha.contents(), alpha.types) == (4.5, [gguf.GGUFValueType.FLOAT32])
    shapes = {tensor.name: tensor.data.shape for tensor in reader.tensors}
    assert (shapes["blk.0.ffn_up.weight.lora_a"], shapes["blk.0.ffn_up.weight.lora_b"]) == ((3, 64), (96, 3))
    assert (shapes["token_embd.weight.lora_a"], shapes["token_embd.weight.lora_b"]) == ((320, 3), (64, 3))


@pytest.mark.parametrize("scales", [(1.5, 0.25), (0.0, 0.0)])
def test_scales_that_one_alpha_cannot_express(model, tmp_path, scales):
    first, second = (random_adapter(model, rank, scale) for rank, scale in zip((2, 5), scales, strict=True))
    mixed = first | {"output": second["output"]}
    lora.save(tmp_path / "mixed.gguf", mixed, model)
    assert_trees_close(products(lora.load(tmp_path / "mixed.gguf", model)), products(mixed), 1e-6)


@pytest.mark.parametrize(("alpha", "scale"), [(16.0, 0.5), (None, 1.0)])
def test_an_adapter_from_another_writer(model, tmp_path, alpha, scale):
    update, kind = random_adapter(model, rank=32)["blk.0.attn_q"], gguf.GGMLQuantizationType.Q8_0
    writer, packed = gguf.GGUFWriter(tmp_path / "other.gguf", "llama"), gguf.quantize(update.a, kind)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    if alpha:
        writer.add_float32("adapter.lora.alpha", alpha)
    writer.add_tensor(f"{Q}.lora_a", packed, raw_dtype=kind)
    writer.add_tensor(f"{Q}.lora_b", np.float16(update.b))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    expected = LowRank(gguf.dequantize(packed, kind), np.float32(np.float16(update.b)), scale)
    assert_trees_close(lora.load(tmp_path / "other.gguf", model), {"blk.0.attn_q": expected}, 0)


PAIR = {f"{Q}.lora_a": np.ones((2, 64)), f"{Q}.lora_b": np.ones((64, 2))}


@pytest.mark.parametrize(
    ("settings", "arrays", "cause"),
    [
        ({"general.type": "model"}, PAIR, "not a LoRA adapter"),
        ({"general.architecture": "qwen2"}, PAIR, "for a 'qwen2' model"),
        ({"tljax.adapter.version": 2}, PAIR, "update tljax"),
        ({"adapter.alora.invocation_tokens": [1]}, PAIR, "aLoRA"),
        ({"adapter.lora.alpha": float("inf")}, PAIR, "alpha of inf"),
        ({}, {}, "no tensors"),
        ({}, {f"{Q}.lora_a": np.ones((2, 64))}, "half a pair"),
        ({}, PAIR | {Q: np.ones((2, 2))}, "is not a matrix NAME"),
        ({}, PAIR | {f"{Q}.lora_a": np.ones((2, 32))}, r"needs \(rank, 64\)"),
        ({}, PAIR | {f"{Q}.lora_b": np.full((64, 2), np.nan)}, "NaN"),
        ({}, {name.replace(".0.", ".7."): array for name, array in PAIR.items()}, "no matrix of this model"),
    ],
)
def test_load_refuses(model, tmp_path, settings, arrays, cause):
    path = tmp_path / "bad.gguf"
    lora.save(path, random_adapter(model), model)
    tensors = [Tensor.from_array(name, np.float32(array)) for name, array in arrays.items()]
    write_gguf(path, read_gguf(path).metadata | settings, tensors)
    with pytest.raises(ValueError, match=f"bad.gguf.*{cause}"):
        lora.load(path, model)


def test_save_refuses_what_llama_cpp_could_not_load(model, tmp_path):
    with pytest.raises(ValueError, match="no matrix of this model"):
        lora.save(tmp_path / "tied.gguf", random_adapter(model), replace(model, head=None))
    with pytest.raises(ValueError, match="empty"):
        lora.save(tmp_path / "empty.gguf", {}, model)
    assert not list(tmp_path.iterdir())


def test_norms_are_skipped_with_a_warning(model, tmp_path):
    adapter, path = random_adapter(model), tmp_path / "a.gguf"
    lora.save(path, adapter, model)
    file, norm = read_gguf(path), Tensor.from_array("blk.0.attn_norm.weight", np.ones(64, np.float32))
    write_gguf(path := path.with_name("b.gguf"), file.metadata, [*file.tensors.values(), norm])
    with pytest.warns(UserWarning, match=r"skipped .*blk\.0\.attn_norm"):
        assert_trees_close(lora.load(path, model), adapter, 0)
