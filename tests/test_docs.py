"""The examples in the README, the manual and the docstrings."""

import dataclasses
import doctest
import importlib
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tljax as tl
from tljax import llm

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("tljax/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def code_of(page):
    return "\n".join(
        re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.M | re.S)
    )


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstrings(module):
    names = {"tl": tl, "jax": jax, "jnp": jnp, "np": np}
    result = doctest.testmod(importlib.import_module(module), extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert result.attempted
    assert not result.failed


@pytest.mark.reference
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)])
def test_a_pages_code_runs_from_top_to_bottom(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page), encoding="utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`.*?`", "", PAGES[page].read_text(encoding="utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (PAGES[page].parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [page for page in PAGES if page != "README.md" and f"docs/{page}" not in readme] == []


def test_the_manual_lists_every_field_of_config():
    section = PAGES["models.md"].read_text(encoding="utf-8").split("## Config")[1].split("\n## ")[0]
    assert [field.name for field in dataclasses.fields(llm.Config) if f"`{field.name}`" not in section] == []
