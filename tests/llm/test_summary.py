from tests.llm.embedding.tiny_encoders import write_folder
from tests.llm.refusals import refused
from tests.llm.tiny_models import tiny_model, write_tiny_model
from tljax.llm.files import open_model, write_gguf
from tljax.llm.files.summary import describe


def test_architecture_type_mix_and_memory(tmp_path):
    path = write_tiny_model(tmp_path / "a.gguf", "qwen3", type="Q8_0", context_length=32768)
    text = " ".join(describe(open_model(path)).split())
    matrices, norms = 320 * 64 + 2 * 64 * (64 + 32 + 32 + 64 + 3 * 96), 64 + 2 * (64 + 64 + 16 + 16)
    weights = matrices // 32 * 34 + norms * 4
    assert f"architecture qwen3 parameters {matrices + norms:,}, tied embeddings" in text
    assert f"Q8_0 {matrices / (matrices + norms):.1%} of the parameters" in text
    assert f"{weights / 1e3:.1f} kB of weights" in text
    for length in (4096, 32768):
        # The values of a head of 16 are padded to 32.
        half, full = ((weights + length * 2 * 2 * (16 + 32) * size) / 1e6 for size in (2, 4))
        assert f"{half:.1f} MB with a cache of {length:,} tokens, or {full:.1f} MB with f32" in text


def test_an_encoder_has_pooling_and_no_cache(tmp_path):
    text = describe(open_model(write_folder(tmp_path, layers=1)))
    assert "mean pooling, from an encoder" in text
    assert not any(word in text for word in ("rope", "cache", "tied", "recurrent"))


def test_name_cannot_write_to_the_terminal(tmp_path):
    metadata, tensors = tiny_model()
    write_gguf(tmp_path / "a.gguf", metadata | {"general.name": "a\x1b[2J\nb\udcff"}, tensors)
    assert describe(open_model(tmp_path / "a.gguf")).splitlines()[0].split() == ["name", "a[2Jb"]


def test_model_that_cannot_run_is_refused(tmp_path):
    with refused("pre-tokenizer 'jina-v2-de' is not supported"):
        describe(open_model(write_tiny_model(tmp_path / "a.gguf", pre="jina-v2-de")))
