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
    "llm": {"ops", "quant"},
    "cli": {"ops", "quant", "llm"},
}


def import_graph(package):
    """Each module's imports from the package, also those under TYPE_CHECKING or inside a function.

    `from a import b` leads to the module a.b if there is one, and otherwise to a itself.
    """
    paths = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in package.rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in names)

    return {module: set(imported(path)) & paths.keys() for module, path in paths.items()}


def circle_in(graph):
    """One circle of imports, each module before the one that it imports, or None."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]


def inside(package):
    return {module: used for module, used in IMPORTS.items() if f"{module}.".startswith(f"{package}.")}


def parts_used_by(package):
    assert inside(package)
    return {name.partition(".")[2].partition(".")[0] for used in inside(package).values() for name in used}


IMPORTS = import_graph(Path(tljax.__file__).parent)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    assert (parts_used_by(f"tljax.{part}") & MAY_IMPORT.keys()) - {part} <= MAY_IMPORT[part]


def test_the_model_leaves_the_native_library_to_the_ops():
    assert "native" not in parts_used_by("tljax.llm.model")


def test_no_files_import_each_other_in_a_circle():
    circle = circle_in(IMPORTS)
    assert not circle, " imports ".join(circle)


@pytest.mark.parametrize(
    ("second", "circular"),
    [
        ("from p.first import name", True),
        ("if TYPE_CHECKING:\n    import p.first", True),
        ("def late():\n    from p import first", True),
        ("from p import name", True),
        ("from p import third", False),
    ],
)
def test_every_kind_of_circle_is_seen(tmp_path, second, circular):
    sources = {"__init__": "from p.first import name", "first": "from p import second", "second": second}
    (tmp_path / "p").mkdir()
    for name, source in (sources | {"third": "import sys"}).items():
        (tmp_path / "p" / f"{name}.py").write_text(source)
    assert bool(circle_in(import_graph(tmp_path / "p"))) == circular


WITHOUT_EXTRAS = """
import sys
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
