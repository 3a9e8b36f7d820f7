"""Programs and pickles of the first release keep working. vectors/record_release.py recorded them."""

import functools
import importlib
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import minigrad

from ..pages import ROOT
from ..test_public_names import PUBLIC
from ..vectors.record_release import parameters, step

RELEASE = json.loads((ROOT / "tests/vectors/release.json").read_text())


def found_at(path):
    module, _, name = path.partition(":")
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def test_every_import_path_has_its_names():
    for path, same_as in RELEASE["modules"].items():
        module = importlib.import_module(path)
        for name in RELEASE["names"][same_as].split():
            assert hasattr(module, name) and name in module.__all__, f"{path}.{name}"


def test_every_name_is_where_pickles_look_for_it_and_takes_its_arguments():
    for path, described in RELEASE["objects"].items():
        value = found_at(path)
        assert value is found_at(described["is"]), path
        for member, before in described.items():
            if member != "is":
                now = parameters(getattr(value, member) if member else value)
                # An argument may be added after the others.
                assert before is None or [p[1:] for p in now[: len(before)]] == [p[1:] for p in before], path
                named = [p[0] for p in before or () if p[0] != "self"]
                assert [p[0] for p in now or () if p[0] in named] == named, f"{path}.{member}"


def test_a_pickled_model_and_optimizer_train_on_as_they_did():
    stored, expected = pickle.loads((ROOT / "tests/vectors/files/release.pickle").read_bytes())
    optimizer, iterator, variable = pickle.loads(stored)
    assert iterator.next() == [2, 3] and variable.name == "v" and variable.array.tolist() == [0, 1, 2]
    step(optimizer)
    found = dict(optimizer.target.namedparams(include_uninit=False))
    assert optimizer.t == 2 and found.keys() == expected.keys()
    for path, array in expected.items():
        # Before batch norm a bias has no gradient but rounding errors, whose sign Adam follows.
        np.testing.assert_allclose(found[path].array, array, atol=0.03 if path == "/predictor/0/b" else 1e-5)
    with pytest.raises(ValueError, match=r"must have shape \(4, any, 3\)"):
        optimizer.target.unused.copyparams(minigrad.ChainList(minigrad.links.Convolution1D(2, 5, 3)))


def test_mypy_resolves_every_public_name(tmp_path):
    names = [f"{module}.{name}" for module, names in PUBLIC.items() for name in names]
    lines = [
        "import minigrad, minigrad.detection, minigrad.torch",
        "import minigrad.functions as F, minigrad.links as L",
    ]
    lines += ["from minigrad.dataset import concat_examples", *(f"reveal_type({name})" for name in names)]
    (tmp_path / "names.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", tmp_path / "names.py"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, [line for line in result.stdout.splitlines() if "error" in line]
    assert result.stdout.count("Revealed type") == len(names)


def test_few_files_lie_loose():
    assert len(list((ROOT / "minigrad").glob("*.py"))) <= 8
