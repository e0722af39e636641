"""Runs whose model or data the first release read in another way than today's does.

version1/identities.json holds what that release stored for each. It was made with this module's `CASES`.
"""

from tests.llm.lora.runs import RECORDS, write_lines
from tests.llm.tiny_checkpoints import (
    added_token,
    change_json,
    checkpoint_weights,
    tokenizer_json,
    write_checkpoint,
    write_json,
)
from tests.llm.tiny_models import CHATML, VOCAB_SIZE

ASK, ANSWER = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "the cat"}
# Only the last question gets a prefix, as the system prompt does in Mistral's templates.
REWRITING = CHATML.replace(
    "{{ message.content }}",
    "{% if message.role == 'user' and loop.revindex <= 2 %}is {% endif %}{{ message.content }}",
)
WITHOUT_SYSTEM = CHATML.replace("in messages", "in messages if message.role != 'system'")


def _tokens_now_read_otherwise(folder):
    """A mask token, an unmarked control token, and a BOS that the two files disagree on."""
    added = [*tokenizer_json()["added_tokens"], added_token(VOCAB_SIZE - 1, "<mask>", special=False)]
    processor = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    write_json(folder / "tokenizer.json", tokenizer_json(added_tokens=added, post_processor=processor))
    change_json(folder / "tokenizer_config.json", mask_token="<mask>", add_bos_token=True)


# A change to the folder, and to each record.
CASES = {
    "plain": (None, {}),
    "mistral's window": (
        lambda f: change_json(f / "config.json", model_type="mistral", sliding_window=48),
        {},
    ),
    "qwen's window": (
        lambda f: change_json(
            f / "config.json", use_sliding_window=True, sliding_window=48, max_window_layers=1
        ),
        {},
    ),
    "tokens": (_tokens_now_read_otherwise, {}),
    "dropped fields": (None, {"system": "is", "history": [["to", "of"]]}),
    "split": (
        lambda f: change_json(f / "tokenizer_config.json", chat_template=REWRITING),
        {"messages": [ASK, ANSWER, ASK, ANSWER], "prompt": None, "completion": None},
    ),
    "now refused": (None, {"weight": 0.5}),
    "no place for a system prompt": (
        lambda f: change_json(f / "tokenizer_config.json", chat_template=WITHOUT_SYSTEM),
        {"messages": [{"role": "system", "content": "is"}, ASK, ANSWER], "prompt": None, "completion": None},
    ),
    "now pairs": (None, {"chosen": "the", "rejected": "and"}),
}


def write_case(folder, name, changed=None):
    """The model's folder and the data. `changed` is "model" or "data", for one that really is another."""
    change, fields = CASES[name]
    architecture = "qwen2" if name.startswith("qwen") else "llama"
    weights = checkpoint_weights(architecture)
    weights["model.norm.weight"][0] += changed == "model"
    model = write_checkpoint(folder / "model", architecture, weights=weights)
    if change:
        change(model)
    records = [record | fields for record in RECORDS[: -1 if changed == "data" else None]]
    return model, write_lines(folder / "data.jsonl", records)
