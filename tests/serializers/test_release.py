"""Pickles of the releases load, and training continues from them."""

import pickle
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import minigrad

from ..pages import ROOT
from ..test_public_names import PUBLIC
from ..vectors.record_release import step


def test_every_class_and_function_is_where_pickles_look_for_it():
    for module, names in tomllib.loads((ROOT / "tests/vectors/pickled_names.toml").read_text()).items():
        for name in names.split():
            assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))


def test_a_pickled_model_and_optimizer_continue_training_as_in_the_release():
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


def test_the_package_has_few_top_level_files():
    assert len(list((ROOT / "minigrad").glob("*.py"))) <= 8
