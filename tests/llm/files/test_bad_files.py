"""Each way that a file goes wrong gets its own message, and no mutation gets anything else."""

import os
import struct

import numpy as np
import pytest

from tests.llm.files.fuzz import mutated
from tests.llm.refusals import refused
from tests.llm.tiny_checkpoints import write_checkpoint
from tests.llm.tiny_models import tiny_model, tokenizer_metadata, write_tiny_model
from tljax.llm.files import open_model, read_gguf, write_gguf
from tljax.llm.files.summary import describe
from tljax.llm.text import Tokenizer

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 105454432\n"


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def string(text):
    return struct.pack("<Q", len(text)) + text


def array(kind, count):
    return start(keys=1) + string(b"key") + struct.pack("<IIQ", 9, kind, count)


def tensor(sizes=(32,), kind=0, offset=0, name=b"t"):
    return string(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset)


def setting(key, value):
    return string(key) + struct.pack("<II", 4, value)


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": LFS_POINTER,
    "is a web page": b"\n<!DOCTYPE html><html>",
    "old GGML format": b"tjgg\3\0\0\0",
    "is a safetensors file": struct.pack("<Q", 2) + b"{}",
    "is not a GGUF file": b"PK\3\4",
    "GGUF version 1;": start(version=1),
    "GGUF version 4;": start(version=4),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 1, 1),
    "claims 1,152,921,504,606,846,976 tensors": start(tensors=2**60),
    "claims 4,294,967,296 metadata keys": start(keys=2**32),
    "claims 1,000,000,000 strings": array(8, 10**9),
    "claims 4,000,000,0.. bytes of metadata": array(6, 10**9),
    "claims 9,223,372,036,854,775,8.. bytes of metadata": start(keys=1) + struct.pack("<Q", 2**63),
    "claims 18,446,744,073,709,551,6.. bytes of metadata": array(8, 2) + struct.pack("<Q", 2**64 - 1),
    "an array of arrays": array(9, 1),
    "unknown value type 13": array(13, 1),
    "key 'a' appears twice": start(keys=2) + setting(b"a", 1) * 2,
    "alignment is 0": start(keys=1) + setting(b"general.alignment", 0),
    "claims 1,000 dimensions": start(1) + string(b"t") + struct.pack("<I", 1000),
    "bytes up to the end of tensor": start(1) + tensor((2**40, 2**40)),
    "the unsupported type TQ1_0": start(1) + tensor((256,), kind=34),
    r"'a\\nb' has the unknown type 999": start(1) + tensor(kind=999, name=b"a\nb"),
    "rows of 32, which Q4_K cannot hold": start(1) + tensor(kind=12),
    "overlaps another": start(2) + tensor() + tensor(offset=32, name=b"u") + bytes(512),
    "is not aligned": start(1) + tensor(offset=4) + bytes(512),
    "tensor 't' appears twice": start(2) + tensor() + tensor(offset=128) + bytes(512),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_file(tmp_path, message):
    (tmp_path / "model.gguf").write_bytes(BAD_FILES[message])
    with refused(message):
        open_model(tmp_path / "model.gguf")


def test_absurd_count_in_a_file_large_enough_to_hold_it(tmp_path):
    with (tmp_path / "model.gguf").open("wb") as stream:
        stream.write(array(0, 1 << 29))
        stream.truncate(1 << 30)
    with refused("bytes of metadata, and the limit is"):
        open_model(tmp_path / "model.gguf")


def test_truncation_anywhere(tmp_path):
    path = write_tiny_model(tmp_path / "model.gguf")
    for size in (path.stat().st_size - 1, 100_000, *range(8000, 40, -97), *range(40, 0, -1)):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=f"is truncated: it has {size:,} of at least"):
            open_model(path)


def test_files_that_are_not_models_are_read_but_not_opened(tmp_path):
    metadata, tensors = tiny_model()
    cases = {
        "LoRA adapter, not a model": ({"general.type": "adapter", "adapter.type": "lora"}, tensors),
        "'mmproj', not a language model": (metadata | {"general.type": "mmproj"}, tensors),
        "holds no weights": (tokenizer_metadata(), {}),
    }
    for message, contents in cases.items():
        (tmp_path / "a.gguf").unlink(missing_ok=True)
        write_gguf(tmp_path / "a.gguf", *contents)
        assert read_gguf(tmp_path / "a.gguf").metadata.keys() == contents[0].keys()
        with refused(message):
            open_model(tmp_path / "a.gguf")
        (tmp_path / "a.gguf").unlink()


def test_paths_that_lead_to_no_model(tmp_path):
    for source in (tmp_path / "absent", str(tmp_path / "absent"), "models/absent.gguf", "absent"):
        with refused("no such file or folder"):
            open_model(source)
    with refused("name is empty"):
        open_model("")
    with refused("no config.json and no GGUF"):
        open_model(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with refused("not a regular file"):
        open_model(tmp_path / "pipe")
    write_tiny_model(tmp_path / "a.gguf"), write_tiny_model(tmp_path / "b.gguf")
    with refused("holds 2 GGUF files"):
        open_model(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with refused("LoRA adapter, not a model"):
        open_model(tmp_path)


def test_checkpoint_cloned_without_lfs(tmp_path):
    (write_checkpoint(tmp_path) / "model.safetensors").write_bytes(LFS_POINTER)
    with refused("model.safetensors is a Git LFS pointer"):
        open_model(tmp_path)


def opens(source):
    """Whether everything short of running the model works. Only a one-line refusal may stop it."""
    try:
        file = open_model(source)
        describe(file)
        assert all(tensor.read().size == tensor.nbytes for tensor in file.tensors.values())
        tokenizer = Tokenizer.from_file(file)
        tokenizer.decode(tokenizer.encode("Hello, 猫 <|im_end|>", special=True))
        tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
    except (ValueError, OSError) as error:
        assert str(error).isprintable()
        return False
    return True


def count_survivors(source, path, reach, trials):
    random, original = np.random.default_rng(0), path.read_bytes()
    survivors = 0
    for _ in range(trials):
        path.write_bytes(mutated(original, reach, random))
        survivors += opens(source)
    return survivors


TRIALS = [400, pytest.param(5000, marks=pytest.mark.slow)]


@pytest.mark.parametrize("trials", TRIALS)
@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json"])
def test_mutated_checkpoint(tmp_path, name, trials):
    assert opens(write_checkpoint(tmp_path))
    assert count_survivors(tmp_path, tmp_path / name, 2000, trials // 4) < trials // 4
