"""Chainer programs, with only their imports changed, give what Chainer gave."""

import re
from pathlib import Path

import numpy as np
import pytest

VECTORS = Path(__file__).parents[1] / "vectors"
RECORDED = dict(np.load(VECTORS / "chainer_programs.npz"))


def ported(source):
    source = re.sub(r"^import chainer$", "import minigrad as chainer", source, flags=re.MULTILINE)
    return re.sub(r"^(from|import) chainer\b", r"\1 minigrad", source, flags=re.MULTILINE)


@pytest.mark.parametrize("name", sorted({key.split(":")[0] for key in RECORDED}))
def test_a_program_gives_chainers_results(name):
    script, namespace = VECTORS / "record_programs.py", {"__name__": "ported"}
    exec(compile(ported(script.read_text()), script, "exec"), namespace)
    results = namespace["run"](name)
    assert set(results) == {key for key in RECORDED if key.startswith(f"{name}:")}
    for key, got in results.items():
        expected = RECORDED[key]
        assert (key, got.shape, got.dtype) == (key, expected.shape, expected.dtype)
        if got.dtype.kind != "f" or (name == "initial_values" and "Orthogonal" not in key):
            np.testing.assert_array_equal(got, expected, key)
        else:
            tolerance = 1e-5 if got.dtype == np.float32 else 1e-9
            np.testing.assert_allclose(got, expected, tolerance, tolerance, err_msg=key)
