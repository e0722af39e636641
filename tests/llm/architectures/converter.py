"""llama.cpp's converter, kept running in a process of its own, since it brings its own gguf package.

The program reads a folder from each line, writes converted.gguf there, and answers with a line.
"""

import contextlib
import json
import runpy
import sys
from pathlib import Path
from unittest import mock


def with_published_layers(config):
    """transformers 5 saves a Mamba hybrid's layers under names that the converter takes for others."""
    if config["model_type"] == "granitemoehybrid":
        names = {"linear_attention": "mamba", "full_attention": "attention"}
        return config | {"layer_types": [names.get(kind, kind) for kind in config["layer_types"]]}
    letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    pattern = "".join(letters[kind] for kind in config.pop("layers_block_type"))
    if "E" not in pattern:
        del config["num_experts_per_tok"], config["n_routed_experts"], config["n_group"], config["topk_group"]
    return config | {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}


def with_published_layer_types(method):
    """transformers renames Qwen 4's attention layers, and the converter then switches their indexer off."""

    def call(self):
        self.hparams["layer_types"] = [own.replace("indexed", "full") for own in self.hparams["layer_types"]]
        method(self)

    return call


def convert(source, folder):
    import conversion

    config = json.loads(Path(folder, "config.json").read_text())
    if config["architectures"] == ["Gemma4UnifiedForCausalLM"]:  # It knows only the published class.
        config["architectures"] = ["Gemma4UnifiedForConditionalGeneration"]
        Path(folder, "config.json").write_text(json.dumps(config))
    converter = conversion.get_model_class(config["architectures"][0])
    # Every variant but BERT's has the same tiny byte-level tokenizer.
    for kind in (converter, getattr(converter, "Ministral3Model", converter)):
        kind.set_vocab = kind.set_vocab if config["model_type"].endswith("bert") else kind._set_vocab_gpt2
        kind.get_vocab_base_pre = lambda *_: "gpt-2"
    if config["model_type"].startswith("qwen4"):
        converter.set_gguf_parameters = with_published_layer_types(converter.set_gguf_parameters)
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", f"{folder}/converted.gguf"]
    sys.argv += ["--no-mtp"] * config["model_type"].startswith(("qwen3_5", "qwen3_next", "qwen4"))
    sys.argv += ["--sentence-transformers-dense-modules"]
    with contextlib.ExitStack() as stack:
        if config["model_type"] in ("granitemoehybrid", "nemotron_h"):
            Path(folder, "config.json").write_text(json.dumps(with_published_layers(config)))
            # The converter then reads the file itself, which transformers would rename again.
            stack.enter_context(mock.patch("transformers.AutoConfig.from_pretrained", side_effect=ValueError))
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    source = sys.argv[1]
    sys.path[:1] = [source, f"{source}/gguf-py"]
    for line in sys.stdin:
        try:
            convert(source, line.strip())
            print("converted", flush=True)
        except (Exception, SystemExit) as error:
            print(f"failed: {error!r}", flush=True)
