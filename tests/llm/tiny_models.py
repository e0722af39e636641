"""Small random models, written as GGUF files without PyTorch or a network.

    path = write_tiny_model(tmp_path / "tiny.gguf", "qwen3", layers=1)

Weights are F32, or `type` for the matrices. llama.cpp loads these files too.
"""

import numpy as np

from tljax.llm.files import Tensor, open_model, write_gguf

ARCHITECTURES = ("llama", "qwen2", "qwen3")
CHATML = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = [" the", " and", " is", " of", " to", " cat", "user", "assistant", "system", "Hello", "ing"]
VOCAB_SIZE = 320


def byte_letters():
    """The 256 letters in which a byte-level vocabulary spells bytes."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


def tiny_vocabulary():
    """The tokens (control tokens, bytes, then the prefixes of a few words) and their merges."""
    words = [word.replace(" ", "Ġ") for word in WORDS]
    merged = list(dict.fromkeys(word[:end] for word in words for end in range(2, len(word) + 1)))
    return CONTROL_TOKENS + byte_letters() + merged, [f"{token[:-1]} {token[-1]}" for token in merged]


def tokenizer_metadata(chat_template=CHATML, add_bos=False, pre="gpt-2"):
    tokens, merges = tiny_vocabulary()
    unused = [f"[PAD{index}]" for index in range(len(tokens), VOCAB_SIZE)]
    types = [3] * len(CONTROL_TOKENS) + [1] * (len(tokens) - len(CONTROL_TOKENS)) + [5] * len(unused)
    settings = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens + unused,
        "token_type": types,
        "merges": merges,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "add_bos_token": add_bos,
    }
    template = {"tokenizer.chat_template": chat_template} if chat_template else {}
    return {f"tokenizer.ggml.{key}": value for key, value in settings.items()} | template


def tiny_model(
    architecture="llama",
    *,
    layers=2,
    width=64,
    ffn_width=96,
    heads=4,
    kv_heads=2,
    head_dim=None,
    context_length=256,
    tied=True,
    type="F32",
    seed=0,
    **tokenizer_options,
):
    """The metadata, and the tensors by name, to change at will before `write_gguf`."""
    head_dim = head_dim or width // heads
    settings = {
        "block_count": layers,
        "context_length": context_length,
        "embedding_length": width,
        "feed_forward_length": ffn_width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 10000.0,
    }
    metadata = {"general.architecture": architecture, "general.name": f"tiny {architecture}"}
    metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    layer = {
        "attn_norm.weight": (width,),
        "attn_q.weight": (heads * head_dim, width),
        "attn_k.weight": (kv_heads * head_dim, width),
        "attn_v.weight": (kv_heads * head_dim, width),
        "attn_output.weight": (width, heads * head_dim),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (ffn_width, width),
        "ffn_up.weight": (ffn_width, width),
        "ffn_down.weight": (width, ffn_width),
    }
    if architecture == "qwen2":
        layer |= {f"attn_{part}.bias": layer[f"attn_{part}.weight"][:1] for part in "qkv"}
    if architecture == "qwen3":
        layer |= {f"attn_{part}_norm.weight": (head_dim,) for part in "qk"}
    shapes = {"token_embd.weight": (VOCAB_SIZE, width), "output_norm.weight": (width,)}
    shapes |= {} if tied else {"output.weight": (VOCAB_SIZE, width)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    tensors = {name: _random_tensor(random, name, shape, type) for name, shape in shapes.items()}
    return metadata | tokenizer_metadata(**tokenizer_options), tensors


def write_tiny_model(path, architecture="llama", **options):
    """Write `tiny_model(architecture, **options)` and return the path."""
    write_gguf(path, *tiny_model(architecture, **options))
    return path


def _random_tensor(random, name, shape, type):
    values = random.standard_normal(shape, np.float32)
    if len(shape) == 1:
        return Tensor.from_array(name, values * 0.2 + name.endswith("norm.weight"))
    values *= 1.5 / shape[1] ** 0.5
    if type == "F32":
        return Tensor.from_array(name, values)
    packed = _pack(values, type)
    return Tensor(name, type, shape, packed.copy)


def _pack(values, type):
    import gguf

    from tljax.quant import quantize

    try:  # in NumPy, which spares a compile, for the types that the gguf package can write
        packed = gguf.quantize(values, gguf.GGMLQuantizationType[type])
    except NotImplementedError:
        packed = quantize(values, type).to_bytes()
    return np.frombuffer(packed, np.uint8)


def even_imatrix(model):
    """An importance matrix beside a model's file, in which all columns count alike."""
    tensors = []
    for name, tensor in open_model(model).tensors.items():
        if len(tensor.shape) > 1:
            sums = np.ones((int(np.prod(tensor.shape[:-2])), tensor.shape[-1]), np.float32)
            tensors += [
                Tensor.from_array(f"{name}.in_sum2", sums),
                Tensor.from_array(f"{name}.counts", sums[:, :1]),
            ]
    keys = {"imatrix.datasets": ["none"], "imatrix.chunk_count": 1, "imatrix.chunk_size": 1}
    write_gguf(path := model.with_suffix(".imatrix"), {"general.type": "imatrix"} | keys, tensors)
    return path
