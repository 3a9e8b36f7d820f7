"""What can be checked of the PyTorch bridge with no torch. The rest is in tests/parity."""

import importlib
import runpy
import subprocess
import sys
from unittest import mock

import pytest

from ..pages import ROOT


def test_importing_minigrad_does_not_even_look_for_torch_or_mpi4py(tmp_path):
    for name in ("torch", "mpi4py"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import minigrad; minigrad.compat.torchvision"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "minigrad.torch", raising=False)
    with pytest.raises(ModuleNotFoundError, match="Run pip install torch"):
        importlib.import_module("minigrad.torch")


def test_cupy_has_the_names_that_the_simulator_lacks():
    cupy = pytest.importorskip("cupy")
    assert callable(cupy.from_dlpack)
    assert hasattr(cupy.ndarray, "__dlpack__") and hasattr(cupy.ndarray, "base")


def test_cupy_takes_the_handle_of_a_stream(monkeypatch):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setitem(sys.modules, "torch", mock.Mock())
    borrowed_stream = runpy.run_path(str(ROOT / "minigrad/torch/interop.py"))["borrowed_stream"]
    # Torch's default stream, and another. Neither is used, so no driver is needed.
    assert [borrowed_stream(cupy.cuda, handle).ptr for handle in (0, 4096)] == [0, 4096]
