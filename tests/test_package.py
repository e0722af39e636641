"""What holds for the package as a whole."""

import ast
import graphlib
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import tljax

MAY_IMPORT = {
    "native": set(),
    "ops": {"native"},
    "quant": {"native", "ops"},
    "ffi": {"ops", "quant"},
    "graph": {"ops", "quant"},
    "llm": {"native", "ops", "quant"},
    "cli": {"ops", "quant", "llm"},
}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [f"{prefix}{alias.name}".split(".") for alias in node.names]
            yield from (name[1] for name in names if name[0] == "tljax" and len(name) > 1)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    files = list((Path(tljax.__file__).parent / part).rglob("*.py"))
    used = {name for path in files for name in imported_parts(path)} & MAY_IMPORT.keys()
    assert files
    assert used - {part} <= MAY_IMPORT[part]


def test_the_handles_modules_import_in_no_circle():
    paths = {path.stem: path for path in (Path(tljax.__file__).parent / "ffi").glob("[!_]*.py")}

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tljax.ffi"):
                yield from node.module.split(".")[2:3] or (alias.name for alias in node.names)

    order = list(
        graphlib.TopologicalSorter({name: imported(path) for name, path in paths.items()}).static_order()
    )
    assert order.index("state") < order.index("failure") < order.index("cell") < order.index("handle")


WITHOUT_EXTRAS = """
import sys
import tomllib
for name in "absl gguf huggingface_hub jinja2 optax safetensors tokenizers torch tqdm".split():
    sys.modules[name] = None
import jax
before = dict(jax.config.values)
import tljax, tljax.ffi, tljax.graph
assert {key: jax.config.values[key] for key in before} == before
from tljax.llm import Model
from tljax.cli import main
sys.exit(main(["inspect", "owner/repo"]))
"""


def test_importing_needs_no_extra_and_changes_no_setting():
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTRAS], capture_output=True, text=True)
    assert done.stderr.startswith("tljax: this needs the package huggingface_hub")


def test_jinja2_is_new_enough_for_its_sandbox_to_hold():
    extras = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    (jinja2,) = (r for r in map(Requirement, extras["optional-dependencies"]["llm"]) if r.name == "jinja2")
    assert list(jinja2.specifier.filter(["2.11.3", "3.1.5", "3.1.6"])) == ["3.1.6"]
