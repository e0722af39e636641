"""Mutates small generated files, and holds tljax's readers to a clean refusal or to another reader's result.

`python -m tests.llm.files.fuzz READER` runs for ten minutes of processor time, in 3 GB of data.
"""

import collections
import contextlib
import itertools
import json
import resource
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import gguf
import numpy as np
import safetensors
import tokenizers

from tests.llm.files.tiny_sentencepiece import train_sentencepiece
from tests.llm.tiny_checkpoints import write_checkpoint
from tests.llm.tiny_models import VOCAB_SIZE, write_tiny_model
from tljax.llm.files import ModelFile, open_model, read_gguf
from tljax.llm.files.pretrained.safetensors import read_safetensors
from tljax.llm.files.pretrained.tokenizer import tokenizer_metadata
from tljax.llm.files.summary import describe
from tljax.llm.text import Tokenizer

TEXT = "Hello there, it's the 猫 in 2024!\n  and the rest"
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    3,
    2**31,
    2**64,
    1.5,
    1e400,
    "",
    "a",
    "\ud800",
    "\n",
    [],
    [[]],
    [0],
    {},
    {"type": "a"},
]


def mutated(data, reach, random):
    """A few bytes within `reach` of the start are flipped, set to an extreme, removed or repeated."""
    data = bytearray(data)
    for _ in range(random.integers(1, 3)):
        at, width = int(random.integers(min(reach, len(data) - 8))), int(random.choice([1, 4, 8]))
        match random.integers(8):
            case 0:
                del data[at : at + width]
            case 1:
                data[at:at] = data[at : at + width]
            case 2 | 3:
                data[at : at + width] = bytes([random.choice([0, 0x7F, 0xFF])]) * width
            case _:
                data[at] ^= 1 << random.integers(8)
    return data


def mutated_json(data, random):
    """Still valid JSON, with one value replaced or removed."""
    parent = root = json.loads(data)
    while True:
        key = (
            list(parent)[random.integers(len(parent))]
            if isinstance(parent, dict)
            else random.integers(len(parent))
        )
        if not (isinstance(parent[key], dict | list) and parent[key] and random.random() < 0.85):
            break
        parent = parent[key]
    if random.random() < 0.2:
        del parent[key]
    else:
        parent[key] = ODD_VALUES[random.integers(len(ODD_VALUES))]
    return json.dumps(root).encode()


class Gguf:
    def __init__(self, folder):
        self.path = write_tiny_model(folder / "model.gguf", layers=1, width=32, ffn_width=32, type="Q8_0")
        self.data = self.path.read_bytes()
        self.header = len(self.data) - sum(tensor.nbytes for tensor in read_gguf(self.path).tensors.values())

    def mutant(self, random):
        return mutated(self.data, self.header, random)

    def ours(self):
        file = open_model(self.path)
        describe(file)
        tokenizer = Tokenizer.from_file(file)
        tokenizer.decode(tokenizer.encode(f"{TEXT}<|im_end|>", special=True))
        tokenizer.encode_chat([{"role": "user", "content": "Hello"}])
        return list(file.metadata), {name: (t.type, t.read().tobytes()) for name, t in file.tensors.items()}

    def theirs(self):
        reader = gguf.GGUFReader(self.path)
        return list(reader.fields)[3:], {
            t.name: (t.tensor_type.name, t.data.tobytes()) for t in reader.tensors
        }


class Safetensors:
    def __init__(self, folder):
        self.path = write_checkpoint(folder) / "model.safetensors"
        self.data = self.path.read_bytes()
        self.header = 8 + int.from_bytes(self.data[:8], "little")

    def mutant(self, random):
        if random.random() < 0.5:
            return mutated(self.data, self.header, random)
        header = mutated_json(self.data[8 : self.header], random)
        return len(header).to_bytes(8, "little") + header + self.data[self.header :]

    def ours(self):
        with contextlib.suppress(ValueError):  # Most mutants are no model, yet some are good files.
            describe(open_model(self.path.parent))
        return {
            name: (t.type, t.shape, t.read().tobytes()) for name, t in read_safetensors(self.path).items()
        }

    def theirs(self):
        try:
            tensors = safetensors.deserialize(self.path.read_bytes())
        except safetensors.SafetensorError as error:
            return error  # The format leaves nothing open, so what its makers refuse is wrong.
        return {name: (t["dtype"], tuple(t["shape"]) or (1,), bytes(t["data"])) for name, t in tensors}


def encoded(folder, vocab_size):
    tokenizer = Tokenizer.from_file(ModelFile(folder, tokenizer_metadata(folder, {}, vocab_size), {}))
    ids = tokenizer.encode(TEXT, bos=False)
    tokenizer.decode(ids)
    return ids


class SentencePiece:
    def __init__(self, folder):
        self.size, self.path = train_sentencepiece(folder).vocab_size(), folder / "tokenizer.model"
        self.data = self.path.read_bytes()

    def mutant(self, random):
        # The settings come last.
        start = len(self.data) - 100 if random.random() < 0.2 else 0
        return self.data[:start] + mutated(self.data[start:], len(self.data), random)

    def ours(self):
        return encoded(self.path.parent, self.size)

    def theirs(self):
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=self.path.read_bytes()).encode(TEXT)


class TokenizerJson:
    def __init__(self, folder):
        self.path = write_checkpoint(folder) / "tokenizer.json"
        self.data = self.path.read_bytes()

    def mutant(self, random):
        return (
            mutated(self.data, len(self.data), random)
            if random.random() < 0.5
            else mutated_json(self.data, random)
        )

    def ours(self):
        return encoded(self.path.parent, VOCAB_SIZE)

    def theirs(self):
        tokenizer = tokenizers.Tokenizer.from_file(str(self.path))
        # It renumbers an added token that contradicts the vocabulary, where tljax keeps the written id.
        written, kept = (
            {token["content"]: token["id"] for token in json.loads(text).get("added_tokens") or ()}
            for text in (self.path.read_bytes(), tokenizer.to_str())
        )
        assert written == kept
        # Its releases differ on whether plain text may spell a special token.
        assert not any(
            token["special"] and token["content"] in TEXT
            for token in json.loads(tokenizer.to_str())["added_tokens"]
        )
        tokenizer = (
            tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        )  # a step that 1.0 added
        return list(tokenizer.encode(TEXT, add_special_tokens=False).ids)


READERS = {
    "gguf": Gguf,
    "safetensors": Safetensors,
    "sentencepiece": SentencePiece,
    "tokenizer.json": TokenizerJson,
}


def outcome(reader, seed):
    """What became of one mutant. A fault raises."""
    reader.path.write_bytes(reader.mutant(np.random.default_rng(seed)))
    with warnings.catch_warnings(action="ignore"):
        try:
            ours = reader.ours()
        except (ValueError, OSError) as error:
            # A library's own error, such as a codec's, names neither the file nor the cause.
            assert type(error) in (ValueError, FileNotFoundError) and str(error).isprintable(), error
            return "refused"
        try:
            theirs = reader.theirs()
        except BaseException as error:  # A panic in Rust is no Exception.
            if isinstance(error, KeyboardInterrupt):
                raise
            return "read by tljax alone"
    assert ours == theirs, f"tljax gives {str(ours)[:80]}, and not {str(theirs)[:80]}"
    return "agreed"


def main(name, seconds=600, first=0):
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    counts, end = collections.Counter(), time.process_time() + float(seconds)
    with tempfile.TemporaryDirectory() as folder:
        reader = READERS[name](Path(folder))
        for seed in itertools.takewhile(lambda _: time.process_time() < end, itertools.count(int(first))):
            try:
                counts[outcome(reader, seed)] += 1
            except Exception as error:
                counts["faults"] += 1
                print(
                    seed,
                    repr(error),
                    traceback.extract_tb((error.__context__ or error).__traceback__)[-1],
                    flush=True,
                )
    print(name, dict(counts))
    return bool(counts["faults"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
