"""The types of GGUF's tokens, and the texts by which llama.cpp knows some of them."""

import re
from enum import IntEnum

# What a sentence-transformers folder says about its texts. llama.cpp reads none of these keys.
PROMPTS = "tljax.embedding.prompts."  # and then a name
DEFAULT_PROMPT = "tljax.embedding.default_prompt"
USUAL_LENGTH = "tljax.embedding.max_seq_length"

# Files often name only one end token, so the others are known by their text.
STOP_TEXTS = (
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|calls|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
)
# Gemma 4's quotation mark in tool calls, which has to show in what the model writes.
GEMMA4_QUOTE = '<|"|>'
# In a model with this in its name, all special tokens but these swallow the white space after them.
PHI3_NAME = re.compile("(phi)-?3", re.IGNORECASE)
PHI3_KEEP_SPACE = ("<unk>", "<s>", "<|endoftext|>")
# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_HIDDEN_BYTES = [byte for byte in range(256) if byte == 0x20 or not chr(byte).isprintable()]
BYTE_TO_LETTER = {byte: 0x100 + index for index, byte in enumerate(_HIDDEN_BYTES)}


class TokenType(IntEnum):
    """SentencePiece's numbering, which GGUF adopted."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def looks_like_control(text: str) -> bool:
    """Some models leave their control tokens unmarked; the brackets give them away."""
    return text.startswith(("<|", "<｜")) and text.endswith(("|>", "｜>")) and text != GEMMA4_QUOTE
