import io
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad.optimizers import SGD, Adam, MomentumSGD
from minigrad.serializers import load_npz, save_npz
from minigrad.testing import assert_allclose

from .op_table.row import normal
from .test_links import Tied

VECTORS = Path(__file__).parent / "vectors"


def saved(obj):
    file = io.BytesIO()
    save_npz(file, obj)
    file.seek(0)
    return file


def contents(obj):
    with zipfile.ZipFile(saved(obj)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file


def test_a_model_that_chainer_saved():
    grouped = minigrad.Chain(
        conv=L.Convolution2D(4, 4, 3, pad=1, nobias=True, groups=2), bn=L.BatchNormalization(4)
    )
    listed = minigrad.ChainList(L.Convolution2D(5, 1), L.BatchNormalization())
    model = minigrad.Chain(
        conv=L.Convolution2D(3, 4, 3, stride=2, pad=1),
        bn=L.BatchNormalization(4),
        blocks=minigrad.ChainList(grouped, listed),
        deconv=L.Deconvolution2D(5, 2, 4, stride=2, pad=1),
        fc=L.Linear(None, 3),
    )
    load_npz(VECTORS / "chainer_model.npz", model)
    with np.load(VECTORS / "chainer_model_io.npz") as recorded, minigrad.using_config("train", False):
        h = recorded["x"]
        for conv, bn in [(model.conv, model.bn), (grouped.conv, grouped.bn), listed]:
            h = F.relu(bn(conv(h)))
        assert_allclose(model.fc(F.relu(model.deconv(h))), recorded["y"])
    with np.load(VECTORS / "chainer_model.npz") as theirs, np.load(saved(model)) as ours:
        assert sorted(ours) == sorted(theirs)
        for key in theirs:
            np.testing.assert_array_equal(ours[key], theirs[key], strict=True)


@pytest.mark.parametrize("make", [SGD, MomentumSGD, Adam])
@pytest.mark.parametrize("pause", [0, 2, 4])
def test_resuming_is_bit_equal_with_tied_weights_and_a_link_first_reached_at_step_three(make, pause):
    def train(model, optimizer, steps):
        for step in steps:
            optimizer.update(model, normal(4, 3, salt=step).astype("f"), late=step >= 2)
            optimizer.new_epoch()

    model, resumed = Tied(), Tied()
    optimizer, resumed_optimizer = make().setup(model), make().setup(resumed)
    train(model, optimizer, range(pause))
    load_npz(saved(optimizer), resumed_optimizer)
    load_npz(saved(model), resumed)
    for pair in [(model, optimizer), (resumed, resumed_optimizer)]:
        np.random.seed(1)
        train(*pair, range(pause, 6))
    assert contents(resumed) == contents(model)
    assert contents(resumed_optimizer) == contents(optimizer)
    assert resumed.layers[0].W is resumed.layers[1].W and resumed_optimizer.epoch == 6


def test_loading_an_earlier_optimizer_forgets_later_state():
    link = L.Linear(3, 1)
    optimizer = Adam().setup(link)
    fresh, expected = saved(optimizer), contents(optimizer)
    optimizer.update(link, normal(1, 3))
    assert sorted(contents(optimizer)) == [
        f"{k}.npy" for k in ["W/m", "W/t", "W/v", "b/m", "b/t", "b/v", "epoch", "t"]
    ]
    load_npz(fresh, optimizer)
    assert contents(optimizer) == expected


def test_uninitialized_parameters_are_stored_as_chainer_stores_them():
    link = L.Linear(1, nobias=True)
    with np.load(saved(link), allow_pickle=True) as file:
        assert file["W"][()] is None
    optimizer = Adam().setup(link)
    load_npz(npz(t=3, epoch=0, **{"W/t": 3}), optimizer)
    assert optimizer.t == 3
    link.W.initialize((1, 2))
    with pytest.raises(ValueError, match="W/m is missing"):
        load_npz(npz(t=3, epoch=0, **{"W/t": 3}), optimizer)


def test_a_misfit_names_every_key_and_changes_nothing():
    model = minigrad.Chain(a=L.Linear(2, 2), b=L.Linear(2, 2))
    before = contents(model)
    with pytest.raises(ValueError, match="load_npz: ") as caught:
        load_npz(npz(**{"a/W": np.ones((2, 2)), "a/b": np.ones(1), "b/b": np.array(["x", "y"])}), model)
    for problem in [
        "a/b must have shape (2,), got (1,)",
        "b/W is missing",
        "b/b must have a dtype like float32",
    ]:
        assert problem in str(caught.value)
    assert contents(model) == before


def test_path_strict_and_ignore_names():
    file, link = npz(**{"fc/W": np.full((1, 1), 2.0), "fc/b": np.ones(5), "other": np.ones(1)}), L.Linear(1)
    load_npz(file, link, path="fc/", ignore_names="fc/b")
    assert (link.W.item(), link.W.dtype, link.b.item()) == (2, np.float32, 0)
    load_npz(file, link, path="fc", ignore_names=[lambda key: key.endswith("/b")])
    load_npz(npz(b=np.ones(1)), link, strict=False)
    assert (link.W.item(), link.b.item()) == (2, 1)


def test_persistent_numbers_and_strings():
    def link(**values):
        result = minigrad.Link()
        for name, value in values.items():
            result.add_persistent(name, value)
        return result

    loaded = link(file="", best=0, table=None)
    load_npz(saved(link(file="noyau é", best=0.5, table=np.arange(3))), loaded)
    assert (loaded.file, loaded.best, loaded.table.tolist()) == ("noyau é", 0.5, [0, 1, 2])
    with pytest.raises(TypeError, match="save_npz: notes must be an array, a number or a string, got dict"):
        saved(link(notes={}))


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    file, lazy = npz(W=np.array(Marker()), b=np.ones(1)), L.Linear(1)
    with pytest.raises(ValueError, match=r"W .*pickled objects, which are never loaded"):
        load_npz(file, L.Linear(1, 1))
    load_npz(file, lazy)
    assert lazy.W.array is None and not (tmp_path / "unpickled").exists()


def test_an_entry_that_claims_a_huge_array_is_refused_unread():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive, archive.open("W.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(
            entry, {"descr": "<f4", "fortran_order": False, "shape": (1, 10**13)}
        )
    with pytest.raises(ValueError, match="W claims shape"):
        load_npz(file, L.Linear(1, nobias=True))


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-40], lambda data: b"text", lambda data: data[:200] + data[210:]]
)
def test_a_damaged_file_is_named(damage, tmp_path):
    link, file = L.Linear(9, 9), tmp_path / "broken.npz"
    before = contents(link)
    file.write_bytes(damage(saved(L.Linear(9, 9)).read()))
    with pytest.raises(ValueError, match=r"broken\.npz must be a whole npz file"):
        load_npz(file, link)
    assert contents(link) == before


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    file = tmp_path / "model"
    save_npz(file, L.Linear(2, 2), compression=False)
    before = file.read_bytes()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*model"):
        save_npz(file, L.Linear(2, 2))
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == before


def test_a_lazily_shaped_link_checks_the_sizes_that_it_knows():
    with pytest.raises(ValueError, match=r"W must have shape \(2, any\), got \(5, 3\)"):
        load_npz(saved(L.Linear(3, 5, nobias=True)), L.Linear(2, nobias=True))
    with pytest.raises(ValueError, match=r"W must have shape \(any, 8, 3, 3\), got \(2, 8, 5, 5\)"):
        load_npz(saved(L.Deconvolution2D(2, 8, 5)), L.Deconvolution2D(8, 3))
