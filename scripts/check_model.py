"""Compare a model's token ids, chat template and logits with transformers and llama.cpp, and print a table.

transformers is used for a checkpoint, in float32. llama.cpp is used if llama-server is on PATH or in
$LLAMA_CPP_BIN, and gets a checkpoint as the F16 file that tljax writes. The exit status is 1 if any differs.
"""

import argparse
import contextlib
import http.client
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from tljax import llm

TEXTS = (
    "The quick brown fox didn't jump;  it's 12345.678 km away.\n\n\tSo it waited.",
    "Ça va? Über naïve façades, 你好，世界。こんにちは 안녕 🙂👩‍🚀 Привет",
    "def area(r):\n    return 3.14 * r**2  # done\r\n",
)
PASSAGE = (
    "A lighthouse stood on the northern cape for two hundred years. Its keepers trimmed the wick, wound the "
    "clockwork and wrote the weather in a book. When the lamp was made electric, the last of them moved to "
    "the village, where he repaired boats and told visitors that the sea had not changed at all."
)
CHAT = [
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "It is 4."},
    {"role": "user", "content": "And twice that?"},
]
# Log-probabilities are compared for the peer's likeliest tokens, after every few tokens of the passage.
LIKELIEST, EVERY = 20, 4
# For their root mean square difference. llama.cpp rounds activations, to 16 bits or with quantized weights 8.
FLOAT32_LIMIT, FLOAT16_LIMIT, INT8_LIMIT = 0.002, 0.03, 0.25
LEAST_COSINE = 0.999
LOADING_SECONDS = 1800


class Row(NamedTuple):
    peer: str
    check: str
    result: str
    agrees: bool | None = None  # None where it could not be compared


class Transformers:
    name, limit = "transformers", FLOAT32_LIMIT

    def __init__(self, folder: Path) -> None:
        import transformers

        self.folder, self.tokenizer = folder, transformers.AutoTokenizer.from_pretrained(folder)

    def ids(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False)["input_ids"]

    def prompt(self) -> str:
        return self.tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True)

    def likeliest(self, ids: list[int], places: range) -> tuple[Any, Any]:
        import torch
        import transformers

        config = transformers.AutoConfig.from_pretrained(self.folder)
        has_tower = hasattr(config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(self.folder, dtype=torch.float32, attn_implementation="eager")
        with torch.no_grad():
            best = model(input_ids=torch.tensor([ids])).logits[0, places].log_softmax(-1).topk(LIKELIEST)
        return best.indices.numpy(), best.values.numpy()

    def embedding(self, text: str) -> Any:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(str(self.folder), device="cpu").float()
        return model.encode(text, normalize_embeddings=True)


class LlamaCpp:
    """A llama-server of its own, on a socket in a private folder."""

    name = "llama.cpp"

    def __init__(self, program: str, model: Path, embeds: bool, stack: contextlib.ExitStack) -> None:
        types = {tensor.type for tensor in llm.files.open_model(model).tensors.values()}
        self.limit = FLOAT16_LIMIT if types <= {"F32", "F16"} else INT8_LIMIT
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._address, log = str(folder / "server.sock"), folder / "log"
        options = ["--embeddings"] if embeds else ["--jinja", "-c", "1024"]
        server = subprocess.Popen(
            [program, "-m", model, "--host", self._address, "-np", "1", *options],
            stdout=stack.enter_context(log.open("w")),
            stderr=subprocess.STDOUT,
        )
        stack.enter_context(server)
        stack.callback(server.kill)
        deadline = time.monotonic() + LOADING_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, RuntimeError):
                self._ask("/health")
                return
            time.sleep(0.1)
        errors = [line for line in log.read_text(errors="replace").splitlines() if "error" in line.lower()]
        raise RuntimeError(f"llama-server did not load it: {errors[0] if errors else 'no answer'}")

    def _ask(self, path: str, **request: Any) -> Any:
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(self._address)
            connection.request("POST" if request else "GET", path, json.dumps(request) if request else None)
            response = connection.getresponse()
            answer = json.loads(response.read().decode(errors="replace"))
        if response.status != 200:
            raise RuntimeError(answer["error"]["message"])
        return answer

    def ids(self, text: str) -> list[int]:
        return self._ask("/tokenize", content=text)["tokens"]

    def prompt(self) -> str:
        return self._ask("/apply-template", messages=CHAT)["prompt"]

    def likeliest(self, ids: list[int], places: range) -> tuple[Any, Any]:
        # The grammar makes the one token that is drawn whole text, without which the server holds it back.
        options = {"n_predict": 1, "n_probs": LIKELIEST, "grammar": 'root ::= "a"'}
        answers = [self._ask("/completion", prompt=ids[: place + 1], **options) for place in places]
        best = [answer["completion_probabilities"][0]["top_logprobs"] for answer in answers]
        return tuple(np.array([[own[key] for own in row] for row in best]) for key in ("id", "logprob"))

    def embedding(self, text: str) -> Any:
        return np.array(self._ask("/v1/embeddings", input=text)["data"][0]["embedding"])


Peer = Transformers | LlamaCpp


def same(ours: Any, theirs: Any) -> tuple[str, bool]:
    if ours == theirs:
        return "equal", True
    first = next(i for i, (own, other) in enumerate(zip_longest(ours, theirs)) if own != other)
    span = 30 if isinstance(ours, str) else 4
    return f"at {first}, tljax has {ours[first:][:span]!r} and the peer {theirs[first:][:span]!r}", False


def token_ids(peer: Peer, model: llm.Model, tokenizer: llm.Tokenizer) -> Iterator[tuple[str, str, Any]]:
    ours = [token for text in TEXTS for token in tokenizer.encode(text, bos=False, eos=False)]
    yield "token ids", *same(ours, [token for text in TEXTS for token in peer.ids(text)])


def chat_template(peer: Peer, model: llm.Model, tokenizer: llm.Tokenizer) -> Iterator[tuple[str, str, Any]]:
    if not tokenizer.has_chat_template:
        yield "chat template", "the model has none", None
        return
    # llama.cpp leaves BOS out of the text, and adds it with the ids.
    bos = tokenizer.decode(tokenizer.encode("", eos=False), special=True)
    yield (
        "chat template",
        *same(*(text.removeprefix(bos) for text in (tokenizer.render_chat(CHAT), peer.prompt()))),
    )


def logits(peer: Peer, model: llm.Model, tokenizer: llm.Tokenizer) -> Iterator[tuple[str, str, Any]]:
    ids = tokenizer.encode(PASSAGE)
    places, half = range(EVERY - 1, len(ids), EVERY), len(ids) // 2
    tokens, expected = peer.likeliest(ids, places)
    first, cache = model.extend(ids[:half], model.init_cache(len(ids)))
    cached = np.concatenate([first, model.extend(ids[half:], cache)[0]])
    for check, own in ("logits", model(ids)), ("cached logits", cached):
        scores = np.asarray(jax.nn.log_softmax(own))[places]
        error = np.sqrt(np.mean((np.take_along_axis(scores, tokens, -1) - expected) ** 2))
        firsts = f"{(scores.argmax(-1) == tokens[:, 0]).sum()} of {len(places)} first choices equal"
        yield (
            check,
            f"log-probabilities differ by {error:.2g} (limit {peer.limit}); {firsts}",
            error <= peer.limit,
        )


def embeddings(peer: Peer, model: llm.Model, tokenizer: llm.Tokenizer) -> Iterator[tuple[str, str, Any]]:
    cosine = np.asarray(llm.embed(model, tokenizer, [PASSAGE]))[0] @ peer.embedding(PASSAGE)
    yield "embedding", f"cosine {cosine:.6f} (limit {LEAST_COSINE})", cosine >= LEAST_COSINE


def compared(source: str) -> Iterator[Row]:
    path = Path(llm.files.open_model(source).path)
    model, tokenizer = llm.load(path, "f32")
    embeds = model.config.pooling is not None
    checks = (token_ids, embeddings) if embeds else (token_ids, chat_template, logits)

    def with_peer(peer: Peer) -> Iterator[Row]:
        return (Row(peer.name, *row) for check in checks for row in check(peer, model, tokenizer))

    needed = ("torch", "sentence_transformers" if embeds else "transformers")
    if not path.is_dir():
        yield Row(Transformers.name, "all", "it needs the checkpoint, and this is a GGUF file")
    elif missing := [name for name in needed if not importlib.util.find_spec(name)]:
        yield Row(Transformers.name, "all", f"{missing[0]} is not installed")
    else:
        try:
            yield from with_peer(Transformers(path))
        except (ValueError, OSError, ImportError) as error:
            yield Row(Transformers.name, "the rest", str(error).strip().splitlines()[0])

    if not (program := shutil.which("llama-server", path=os.environ.get("LLAMA_CPP_BIN"))):
        yield Row(LlamaCpp.name, "all", "llama-server is not on PATH or in $LLAMA_CPP_BIN")
        return
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            checkpoint, path = path, Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.gguf")
            llm.quantize_file(checkpoint, path, "F16")
        try:
            yield from with_peer(LlamaCpp(program, path, embeds, stack))
        except (RuntimeError, OSError) as error:
            yield Row(LlamaCpp.name, "the rest", str(error))


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check_model", description=__doc__)
    parser.add_argument("model", metavar="MODEL", help="a GGUF file, a checkpoint folder or a hub id")
    try:
        rows = list(compared(parser.parse_args().model))
    except (ValueError, OSError) as error:
        sys.exit(f"check_model: {error}")
    verdicts = {True: "agrees", False: "DIFFERS", None: "skipped"}
    print(f"{'peer':14}{'check':15}{'verdict':9}result")
    for peer, check, result, agrees in rows:
        print(f"{peer:14}{check:15}{verdicts[agrees]:9}{result}")
    if not (made := [row.agrees for row in rows if row.agrees is not None]):
        sys.exit("check_model: nothing could be compared")
    return 0 if all(made) else 1


if __name__ == "__main__":
    sys.exit(main())
