"""Nothing is lost to a signal, a second run, a full disk or a loss that is not finite."""

import errno
import os
import signal
import stat

import numpy as np
import pytest

from minigrad.detection.command import checkpoint
from minigrad.detection.command.main import main
from minigrad.detection.model.recipes import RECIPES
from minigrad.detection.training import trainer as training

from .folders import edit
from .processes import assert_same_run, ended, started, waiting


@pytest.fixture
def args(folder, tiny, monkeypatch):
    """A command of six steps, without its --out's value."""
    monkeypatch.setitem(RECIPES, "small", tiny)
    return [
        "train",
        "--data",
        str(folder),
        *["--recipe", "small", "--steps", "6", "--checkpoint-every", "2", "--out"],
    ]


def saved(out):
    return checkpoint.load(out, (out / "checkpoint.npz").read_bytes())


@pytest.mark.parametrize(
    ("number", "pause", "kept", "status"),
    [
        (signal.SIGKILL, 4, 2, -9),
        (signal.SIGKILL, 1, 0, -9),
        (signal.SIGTERM, 3, 3, 143),
        (signal.SIGINT, 5, 5, 130),
    ],
)
def test_a_resumed_run_is_bit_equal_to_an_unbroken_one(number, pause, kept, status, args, tmp_path):
    out = tmp_path / "broken"
    with started([*args, out], tmp_path, pause) as child:
        waiting(child, tmp_path)
        with pytest.raises(SystemExit, match="in use by a command that is still running"):
            main([*args, str(out), "--resume"])
        child.send_signal(number)
        (tmp_path / "go").touch()
        code, output = ended(child)
    assert code == status and "Traceback" not in output
    assert len(saved(out).state["history"]) == kept and not (out / "model.npz").exists()

    # What a kill in the middle of a write leaves. The options come from the checkpoint.
    (leftover := out / f".checkpoint.npz.{'0' * 32}.partial").write_bytes(b"PK")
    main(["train", "--resume", "--out", str(out)])
    main([*args, str(tmp_path / "unbroken")])
    assert_same_run(out, tmp_path / "unbroken")
    assert not leftover.exists()


def test_another_run_is_never_replaced_unasked(args, folder, tmp_path, capsys):
    out = tmp_path / "run"
    args = [*args, str(out)]
    main([*args, "--resume"])
    assert "starts from the beginning" in capsys.readouterr().err
    before = {file: file.read_bytes() for file in out.iterdir()}

    def refused(pattern, *more):
        with pytest.raises(SystemExit, match=pattern):
            main([*args, *more])
        assert all(file.read_bytes() == content for file, content in before.items())

    refused(r"already holds model\.npz.*--resume or --overwrite")
    refused("--lr 0.002, not 0.1; --seed 0, not 1", "--resume", "--seed", "1", "--lr", "0.1")
    # A finished run has nothing left to do, wherever its data has gone.
    main([*args, "--resume", "--data", str(folder.rename(tmp_path / "moved"))])
    assert all(file.read_bytes() == content for file, content in before.items())
    edit((tmp_path / "moved").rename(folder), lambda content: content["annotations"].pop(), ["train"])
    refused("needs the images and labels", "--resume")
    (out / "checkpoint.npz").write_bytes(before.pop(out / "checkpoint.npz")[:5000])
    refused("must be a whole checkpoint", "--resume")
    (out / "checkpoint.npz").unlink()
    refused("no checkpoint to resume", "--resume")

    main([*args, "--overwrite"])
    assert (out / "model.npz").read_bytes() != before[out / "model.npz"]


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(args, tmp_path, monkeypatch):
    real, steps = training.training_losses, iter(range(1, 7))

    def losses(*arguments):
        values = real(*arguments)
        return values | {"box": values["box"] * np.inf} if next(steps) == 4 else values

    monkeypatch.setattr(training, "training_losses", losses)
    with pytest.raises(SystemExit, match=r"at step 4, these losses are not finite: box\n.*of step 2"):
        main([*args, str(tmp_path / "run")])
    assert len(saved(tmp_path / "run").state["history"]) == 2


@pytest.mark.parametrize("rate", ["1e30", "1e45"])
def test_a_real_divergence(rate, args, tmp_path):
    with pytest.raises(SystemExit, match=r"training diverged.* not finite: .+\n.*last good checkpoint"):
        main([*args, str(tmp_path / "run"), "--lr", rate, "--checkpoint-every", "1"])
    assert all(np.isfinite(param.array).all() for param in saved(tmp_path / "run").model.params())


def test_a_full_disk_keeps_the_last_checkpoint(args, tmp_path, monkeypatch):
    writes = iter(range(9))

    def fsync(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(writes) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(SystemExit, match=r"cannot be written: No space left on device\n.*of step 2"):
        main([*args, str(tmp_path / "run")])
    assert len(saved(tmp_path / "run").state["history"]) == 2


def test_a_mistyped_folder_is_not_resumed_on_generated_shapes(args, tmp_path):
    with pytest.raises(SystemExit, match=r"--resume needs a checkpoint, but .*typo holds none"):
        main(["train", "--resume", "--out", str(tmp_path / "typo")])
    assert not (tmp_path / "typo").exists()
