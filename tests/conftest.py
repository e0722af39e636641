import gc
import os
import shutil
import time
from pathlib import Path

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_num_cpu_devices", int(os.environ.get("TLJAX_TEST_DEVICES", 2)))
jax.config.update("jax_numpy_rank_promotion", "raise")

# Workers, the programs that tests start and later runs all share what was compiled.
for name, default in {
    "jax_compilation_cache_dir": str(Path(__file__).resolve().parents[1] / ".jax_cache"),
    "jax_persistent_cache_min_compile_time_secs": 0,
}.items():
    if name.upper() not in os.environ:
        os.environ[name.upper()] = str(default)
        jax.config.update(name, default)

# Tracing makes many small objects, and at Python's default a tenth of the time goes to collecting them.
gc.set_threshold(50_000, 20, 20)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def last_count():
    return {"time": time.monotonic()}


@pytest.fixture(autouse=True)
def room_for_more_programs(last_count):
    """Compiled programs hold memory maps, and XLA crashes when it cannot have more than Linux's 65,530."""
    maps = Path("/proc/self/maps")
    if time.monotonic() - last_count["time"] > 5 and maps.exists():
        if maps.read_bytes().count(b"\n") > 35_000:
            jax.clear_caches()
            gc.collect()
        last_count["time"] = time.monotonic()


@pytest.fixture(scope="session")
def shared_cases():
    """The folder of outside test vectors that may lie beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "cases"
    if not folder.is_dir():
        pytest.skip("no folder of outside test vectors beside the checkout")
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    """Maps a program's name, such as llama-tokenize, to its path in $LLAMA_CPP_BIN or on PATH."""

    def find(program):
        path = shutil.which(program, path=os.environ.get("LLAMA_CPP_BIN"))
        if path is None:
            pytest.fail(f"{program} not found: set LLAMA_CPP_BIN to llama.cpp's programs")
        return path

    return find


@pytest.fixture(scope="session")
def smollm_folder():
    """The checkpoint of SmolLM2-135M-Instruct, downloaded once."""
    from huggingface_hub import snapshot_download

    patterns = {"allow_patterns": ["*.json", "*.safetensors"], "ignore_patterns": ["*/*"]}
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **patterns))


@pytest.fixture(scope="session")
def llama_cpp_source():
    """llama.cpp's source tree at $LLAMA_CPP_SOURCE, for its vocabularies, test vectors and converter."""
    folder = os.environ.get("LLAMA_CPP_SOURCE")
    if not folder or not (Path(folder) / "convert_hf_to_gguf.py").is_file():
        pytest.fail("llama.cpp's source not found: set LLAMA_CPP_SOURCE to its folder")
    return Path(folder).resolve()
