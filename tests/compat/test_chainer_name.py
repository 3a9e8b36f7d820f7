"""Programs that say `import chainer`, each in a process of its own."""

import json
import os
import subprocess
import sys

import pytest

from ..pages import ROOT

VECTORS = ROOT / "tests/vectors"
RECORDED = json.loads((VECTORS / "chainer_training.json").read_text())
RUNNER = ["-m", "minigrad.compat.chainer"]


def python(*arguments, cwd=None):
    env = os.environ | {"PYTHONPATH": str(ROOT), "MINIGRAD_CPU_KERNELS": "numpy"}
    command = [sys.executable, "-W", "error", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)


def approximately(value):
    if isinstance(value, dict):
        return {key: approximately(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(approximately, value))
    return pytest.approx(value, rel=1e-9) if isinstance(value, float) else value


def test_a_trainer_logs_what_chainers_did_and_resumes_its_snapshot(tmp_path):
    files = tmp_path / "found.json", VECTORS / "files/chainer_snapshot.npz"
    run = python(*RUNNER, VECTORS / "record_training.py", *files)
    assert (run.returncode, run.stderr) == (0, "")
    found = json.loads(files[0].read_text())
    for name, expected in RECORDED.items():
        assert found[name] == approximately(expected), name


PROGRAM = """
import sys
import chainer, chainerx, minigrad, neighbour, PIL, pytest
import chainer.functions.activation.relu, chainer.training.extensions, chainer.backends.cuda
from chainer.dataset import download
from chainer.dataset.download import get_dataset_root
from chainer.datasets import get_cifar10, tuple_dataset
from chainer.testing import attr, product
from chainer.testing.attr import gpu
from chainer.training import trigger
from chainer.training.updaters.standard_updater import StandardUpdater

assert chainer is minigrad and chainer.functions.activation.relu is minigrad.functions.relu and PIL.Image
assert StandardUpdater is minigrad.training.StandardUpdater is chainer.training.updater.StandardUpdater
assert trigger.IntervalTrigger and tuple_dataset.TupleDataset is minigrad.datasets.TupleDataset
from chainer.training.triggers import interval_trigger
assert interval_trigger.IntervalTrigger and chainer.training.extensions.log_report.LogReport
import chainer.training.workers as late
assert late is sys.modules["minigrad.training.workers"] and late.__name__ == late.__spec__.name
minigrad.compat.chainer.install()

assert not chainerx.is_available() and not isinstance(1, chainerx.ndarray)
for call in get_cifar10, get_dataset_root, download.cached_download, product, gpu, chainerx.ndarray:
    with pytest.raises(NotImplementedError, match="^chainer.* out of minigrad's scope"):
        call()
with pytest.raises(AttributeError, match="chainerx.array: ChainerX is out of"):
    chainerx.array
with pytest.raises(ImportError, match="link and function hooks are out of"):
    import chainer.link_hooks
with pytest.raises(ModuleNotFoundError):
    import chainer.nothing
print(__name__, sys.argv[1:])
sys.exit(3)
"""


@pytest.mark.parametrize("as_module", [False, True])
def test_the_command_runs_a_program_as_python_would(as_module, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "neighbour.py").touch()
    target = ["-m", "program"] if as_module else [tmp_path / "program.py"]
    run = python(*RUNNER, *target, "-h", "a b", cwd=tmp_path if as_module else None)
    assert (run.stderr, run.stdout, run.returncode) == ("", "__main__ ['-h', 'a b']\n", 3)


def test_a_script_that_is_not_there():
    run = python(*RUNNER, "nothing.py")
    assert run.returncode == 1 and run.stderr.startswith("usage: ") and "no file nothing.py" in run.stderr


def test_importing_minigrad_takes_no_name_and_loads_no_trainer(tmp_path):
    (tmp_path / "chainer.py").write_text("is_real = True")
    code = """
import sys, minigrad
late = "chainer chainerx multiprocessing PIL tqdm minigrad.training.trainer"
assert not sys.modules.keys() & set(late.split())
import chainer
assert chainer.is_real and minigrad.datasets.TupleDataset and minigrad.training.Trainer
minigrad.compat.chainer.install()
"""
    assert (
        "RuntimeError: install: Chainer itself has been imported" in python("-c", code, cwd=tmp_path).stderr
    )
