import math

import jax
import numpy as np
import pytest

from tests.llm.lora.in_pytorch import in_their_order, peft_model
from tests.llm.lora.runs import OPTIONS, assert_trees_close, curve, random_adapter, read_metrics
from tests.llm.tiny_models import VOCAB_SIZE, write_tiny_model
from tljax import llm
from tljax.llm import LowRank, lora

PAIRS = [{"prompt": f"Hello {n}", "chosen": "the cat", "rejected": "of and" + " to" * n} for n in range(3)]


def random_pairs(count):
    """Sides of unlike lengths."""
    draw = np.random.default_rng(0)
    sides = [(draw.integers(VOCAB_SIZE, size=(count, n)), draw.random((count, n)) < 0.6) for n in (14, 9)]
    return *sides[0], *sides[1]


def test_pairs_train_by_dpo(inputs, model, tmp_path):
    """Three pairs on two devices need a row of padding, which must not count."""
    options = OPTIONS | {"beta": 0.3, "progress": False}
    adapter = llm.finetune(inputs[0], iter(PAIRS), tmp_path / "a.gguf", **options)
    llm.finetune(inputs[0], PAIRS, tmp_path / "a.gguf", steps=7, resume=True, progress=False)
    losses = curve(read_metrics(tmp_path / "a.metrics.jsonl"))
    assert losses[0] == pytest.approx(math.log(2), rel=1e-5) and losses[-1] < 0.3

    examples = llm.data.read(PAIRS, llm.load(inputs[0])[1])
    tokens = np.array(
        [[np.pad(side.tokens, (0, 32 - len(side.tokens))) for side in pair] for pair in examples]
    )
    masks = np.array([[np.pad(side.mask, (0, 32 - len(side.mask))) for side in pair] for pair in examples])
    score = jax.jit(lambda adapter: llm.log_probs(model.with_adapter(adapter), tokens))
    untrained = jax.tree.map(np.zeros_like, adapter)
    gains = ((np.asarray(score(adapter)) - np.asarray(score(untrained))) * masks[..., 1:]).sum(-1)
    assert losses[-1] == pytest.approx(np.logaddexp(0, 0.3 * (gains[:, 1] - gains[:, 0])).mean(), rel=1e-3)
    with pytest.raises(ValueError, match=r"beta was 0\.3, and is now 0\.1"):
        llm.finetune(inputs[0], PAIRS, tmp_path / "a.gguf", beta=0.1, resume=True)


def test_the_sides_need_one_batch_shape(model):
    with pytest.raises(ValueError, match=r"one batch shape, got \(2,\) and \(3,\)"):
        lora.dpo_loss(None, model, *random_pairs(2)[:2], *random_pairs(3)[2:])


@pytest.mark.reference
def test_loss_and_gradient_match_pytorch(tmp_path):
    import torch

    path = write_tiny_model(tmp_path / "model.gguf", type="Q4_K", tied=False, width=256, ffn_width=256)
    model, pairs = llm.load(path)[0], random_pairs(3)
    adapter = random_adapter(model)
    loss, gradient = jax.jit(jax.value_and_grad(lora.dpo_loss))(adapter, model, *pairs, 0.2)

    peer, factors = peft_model(path, model.config, adapter)

    def margins():
        def total(tokens, mask):
            scores = peer(tokens).logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
            return (scores * mask[:, 1:]).sum(-1)

        return total(*map(torch.tensor, pairs[:2])) - total(*map(torch.tensor, pairs[2:]))

    with peer.disable_adapter(), torch.no_grad():
        reference = margins()
    expected = -torch.nn.functional.logsigmoid(0.2 * (margins() - reference)).mean()
    expected.backward()
    ours = {name: LowRank(g.a, in_their_order(model.config, name, g.b)) for name, g in gradient.items()}
    theirs = {name: LowRank(a.grad.numpy(), b.grad.numpy()) for name, (a, b) in factors.items()}
    errors = jax.tree.map(lambda x, y: np.linalg.norm(x - y) / np.linalg.norm(y), ours, theirs)
    print(f"loss {loss:.7f} and {expected:.7f}, gradients within {max(jax.tree.leaves(errors)):.1e}")
    np.testing.assert_allclose(loss, expected.item(), rtol=1e-5)
    assert_trees_close(ours, theirs, 1e-4)
