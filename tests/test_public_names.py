"""What is public is kept for good, so it is listed by hand. The examples use nothing else."""

import ast
import tomllib

import pytest

from .pages import ROOT

PUBLIC = {
    module: names.split()
    for module, names in tomllib.loads((ROOT / "tests/public_names.toml").read_text()).items()
}


def exported(module):
    """`__all__`, read from the source so that torch need not be there. None for a name that is no module."""
    path = ROOT.joinpath(*module.split("."))
    for file in (path / "__init__.py", path.with_suffix(".py")):
        # Letter case matters: `Parameter` is not parameter.py.
        if file.exists() and path.name.islower():
            for node in ast.parse(file.read_text("utf-8")).body:
                if isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == "__all__":
                    return ast.literal_eval(node.value)
    return None


def test_the_list_is_what_the_modules_export():
    found, modules = {}, ["minigrad", "minigrad.torch"]
    for module in modules:
        found[module] = sorted(exported(module))
        modules += [f"{module}.{name}" for name in found[module] if exported(f"{module}.{name}")]
    assert found == {module: sorted(names) for module, names in PUBLIC.items()}


@pytest.mark.parametrize("file", sorted((ROOT / "examples").rglob("*.py")), ids=lambda file: file.name)
def test_examples_use_public_names_only(file):
    nodes = list(ast.walk(ast.parse(file.read_text("utf-8"))))
    paths, used = {}, set()
    for node in nodes:
        if isinstance(node, ast.Import):
            paths |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            paths |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            used.add(f"{paths.get(first)}.{rest}")
    for path in used | set(paths.values()):
        module, _, name = path.rpartition(".")
        if module in PUBLIC:
            assert name in PUBLIC[module], path
        elif module.startswith("minigrad") and path in paths.values():
            pytest.fail(f"{module} is private")
