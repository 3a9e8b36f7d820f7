"""The reference lists exactly the public names, the examples use no others, and the docs' code runs."""

import ast
import importlib
import re
from pathlib import Path

import pytest

import minigrad

ROOT = Path(__file__).parents[1]
MODULES = ["minigrad"] + [
    f"minigrad.{name}" for name in minigrad.__all__ if hasattr(getattr(minigrad, name), "__all__")
]
MODULES += [f"minigrad.compat.{name}" for name in minigrad.compat.__all__]


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_lists_each_public_name(name):
    section = (ROOT / "docs" / "reference.md").read_text().split(f"## `{name}`\n")[1].split("\n##")[0]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)[`(]", first_cells)) == set(importlib.import_module(name).__all__)


@pytest.mark.parametrize("file", sorted((ROOT / "examples").rglob("*.py")), ids=lambda file: file.name)
def test_examples_use_public_names_only(file):
    aliases = {"F": "minigrad.functions", "L": "minigrad.links"} | {
        name.split(".")[-1]: name for name in MODULES
    }
    del aliases["optimizer"]  # Programs give that name to their own optimizer.
    used = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("minigrad"):
            used += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in aliases:
            used.append((aliases[node.value.id], node.attr))
    assert [
        (m, name) for m, name in used if m not in MODULES or name not in importlib.import_module(m).__all__
    ] == []


@pytest.mark.parametrize(
    "page", ["README.md", "docs/autograd.md", "docs/chainer.md", "docs/files.md", "docs/roi.md"]
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


def test_the_code_for_gpus_runs(gpu):
    run_page("docs/gpu.md")


def run_page(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert any("assert" in block or "check_gradients(" in block for block in blocks)
    exec("\n".join(blocks), {})
