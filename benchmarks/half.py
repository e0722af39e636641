"""What the 16-bit modes cost trained models in accuracy: perplexity, and the gradient beside PEFT's.

Each side's gradient is compared with its own in float32, for one adapter and one text.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from benchmarks import peers
from benchmarks.timing import Row
from tljax import llm

MODELS = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16"}
WINDOWS, WINDOW = 4, 256
# PEFT's float16 gradient would underflow without it. Ours is taken with none.
_LOSS_SCALE = 1024.0


def run() -> Iterator[Row]:
    for name, repository in MODELS.items():
        model, tokenizer = llm.load(peers.hub_model_file(repository, "Q4_K_M"))
        ids = tokenizer.encode(peers.perplexity_text().read_text()[:20_000])
        tokens = np.reshape(ids[: WINDOWS * (WINDOW + 1)], (WINDOWS, -1))
        adapter = _adapter(model)
        modes = {mode: model.with_activations(mode) for mode in TYPES}
        perplexities = {
            mode: float(np.exp(-llm.log_probs(own, tokens).mean())) for mode, own in modes.items()
        }
        ours = {mode: _our_gradient(own, adapter, tokens[0]) for mode, own in modes.items()}
        with tempfile.TemporaryDirectory() as folder:
            llm.lora.save_peft(folder, adapter, model)
            theirs = {
                mode: _peer_gradient(repository, folder, type, tokens[0]) for mode, type in TYPES.items()
            }
        for mode in ("bf16", "f16"):
            yield Row(
                f"{name} perplexity, {mode}", "", perplexities[mode], "f32", perplexities["f32"], "<= 1.01"
            )
            errors = [
                100 * np.linalg.norm(g[mode] - g["f32"]) / np.linalg.norm(g["f32"]) for g in (ours, theirs)
            ]
            yield Row(f"{name} gradient's error, {mode}", "%", errors[0], "PEFT", errors[1], "<= 1")


def _adapter(model: llm.Model) -> Any:
    """One whose two halves both get gradients."""
    random, adapter = np.random.default_rng(0), llm.lora.init(model, jax.random.key(0))
    return jax.tree.map(lambda w: w + 1e-3 * random.standard_normal(w.shape, np.float32), adapter)


def _our_gradient(model: llm.Model, adapter: Any, tokens: np.ndarray) -> np.ndarray:
    return np.float64(ravel_pytree(jax.grad(llm.lora.loss)(adapter, model, tokens, remat=True))[0])


def _peer_gradient(repository: str, folder: str, type: str, tokens: np.ndarray) -> np.ndarray:
    """With the model in `type`, and the adapter in float32, as PEFT keeps it."""
    import peft
    import torch
    import transformers
    from torch.utils._python_dispatch import TorchDispatchMode

    aten = torch.ops.aten

    class AsOnTensorCores(TorchDispatchMode):
        """16-bit products summed in float32. PyTorch's own take minutes on a CPU that lacks the type."""

        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if op in (aten.mm.default, aten.bmm.default):
                return op(*(x.float() for x in args)).to(args[0].dtype)
            return op(*args, **(kwargs or {}))

    torch.set_num_threads(peers.THREADS)
    transformers.utils.logging.disable_progress_bar()
    base = transformers.AutoModelForCausalLM.from_pretrained(
        repository, dtype=getattr(torch, type), experts_implementation="eager"
    )
    model, ids = peft.PeftModel.from_pretrained(base, folder, is_trainable=True), torch.tensor(tokens[None])
    with AsOnTensorCores():
        (model.eval()(ids, labels=ids, use_cache=False).loss * _LOSS_SCALE).backward()
    return np.concatenate([p.grad.double().ravel() for p in model.parameters() if p.requires_grad])
