import io
import os
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad.optimizers import SGD, Adam, AMSGrad, MomentumSGD, RMSprop
from minigrad.serializers import load_npz, save_npz
from minigrad.testing import assert_allclose

from ..links.test_links import Tied
from ..op_table.row import normal
from ..vectors import record_files, record_optimizers

VECTORS = Path(__file__).parents[1] / "vectors"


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


def assert_refused(file, obj, pattern):
    """Check that loading is a ValueError and changes nothing, and return the message."""
    before = contents(obj)
    with pytest.raises(ValueError, match=pattern) as caught:
        load_npz(file, obj)
    assert contents(obj) == before
    return str(caught.value)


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


@pytest.mark.parametrize("make", [SGD, MomentumSGD, RMSprop, Adam, AMSGrad])
@pytest.mark.parametrize("pause", [0, 2, 4])
def test_resuming_is_bit_equal_with_tied_weights_and_a_link_first_reached_at_step_three(
    make, pause, implementation, device
):
    def train(model, optimizer, steps):
        for step in steps:
            optimizer.update(model, device.send(normal(4, 3, salt=step).astype("f")), late=step >= 2)
            optimizer.new_epoch()

    model, resumed = Tied().to_device(device), Tied().to_device(device)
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
    keys = ["W/m", "W/t", "W/v", "b/m", "b/t", "b/v", "epoch", "t"]
    assert sorted(contents(optimizer)) == [f"{key}.npy" for key in keys]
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
    assert_refused(npz(t=3, epoch=0, **{"W/t": 3}), optimizer, "W/m is missing")


def test_a_mismatch_names_every_key_and_changes_nothing():
    model = minigrad.Chain(a=L.Linear(2, 2), b=L.Linear(2, 2))
    file = npz(**{"a/W": np.ones((2, 2)), "a/b": np.ones(1), "b/b": np.array(["x", "y"])})
    message = assert_refused(file, model, "load_npz: ")
    assert "a/b must have shape (2,), got (1,)" in message and "b/W is missing" in message
    assert "b/b must have a dtype like float32" in message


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
    loaded = link(rate=np.float32(0), sizes=[0, 0], pair=(0.0, 0.0))
    load_npz(saved(link(rate=np.float32(2), sizes=[3, 4], pair=(0.5, 1.0))), loaded)
    assert (type(loaded.rate), loaded.rate, loaded.sizes, loaded.pair) == (np.float32, 2, [3, 4], (0.5, 1))
    with pytest.raises(TypeError, match="save_npz: notes must be an array, a number or a string, got dict"):
        saved(link(notes={}))


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    file, lazy = npz(W=np.array(Marker()), b=np.ones(1)), L.Linear(1)
    for link in (L.Linear(1, 1), lazy):
        assert_refused(file, link, "W holds pickled objects, which are never loaded")
    assert lazy.W.array is None and not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    ("link", "descr", "shape", "zip_size", "pattern"),
    [
        (L.Linear(1, 1, nobias=True), "<f4", (1, 10**7), None, r"W must have shape \(1, 1\)"),
        (L.Linear(1, 1, nobias=True), "<U10000000", (1, 1), None, "W must have a dtype like float32"),
        (L.Linear(1, nobias=True), "<f4", (1, 10**13), None, "W claims shape"),
        (L.Linear(1, nobias=True), "<f4", (1, -4), None, "W claims shape"),
        (L.Linear(1, nobias=True), "<f4", (1, 10**13), 4 * 10**13 + 128, "W is damaged: it claims"),
    ],
)
def test_an_entry_that_claims_a_huge_array_is_refused_unread(link, descr, shape, zip_size, pattern):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("W.npy", "w") as entry:
            header = {"descr": descr, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(entry, header)
            entry.write(bytes(4 * 10**7))
        archive.getinfo("W.npy").file_size = zip_size or archive.getinfo("W.npy").file_size
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=pattern):
            load_npz(file, link)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-40],
        lambda data: b"",
        lambda data: data[:200] + data[210:],
        lambda data: pickle.dumps({}),
    ],
)
def test_a_damaged_file_is_named(damage, tmp_path):
    (file := tmp_path / "broken.npz").write_bytes(damage(saved(L.Linear(9, 9)).read()))
    assert_refused(file, L.Linear(9, 9), r"broken\.npz must be a whole npz file")


def test_a_lazily_shaped_link_checks_the_sizes_that_it_knows():
    file = saved(L.Linear(3, 5, nobias=True))
    assert_refused(file, L.Linear(2, nobias=True), r"W must have shape \(2, any\), got \(5, 3\)")
    file = saved(L.Deconvolution2D(2, 8, 5))
    assert_refused(file, L.Deconvolution2D(8, 3), r"W must have shape \(any, 8, 3, 3\), got \(2, 8, 5, 5\)")


@pytest.mark.parametrize("writer", record_files.WRITERS)
def test_files_of_chainer_and_of_the_release_resume_as_in_chainer(writer, implementation, device):
    found = record_files.resumed(minigrad, record_files.paths(writer), device)
    with np.load(record_files.FILES / "resumed.npz") as recorded:
        assert_allclose(found, recorded[writer], 1e-5, 0)


def test_a_save_writes_what_chainer_was_seen_to_open():
    for path, obj in zip(record_files.paths("minigrad"), record_files.build(minigrad)):
        load_npz(path, obj)
        with zipfile.ZipFile(path) as archive:
            assert contents(obj) == {name: archive.read(name) for name in archive.namelist()}


def test_only_an_enabled_rule_marks_the_state_that_it_lacks():
    link = L.Linear(1)
    optimizer = MomentumSGD().setup(link)
    link.b.update_rule.enabled = False
    with np.load(saved(optimizer), allow_pickle=True) as file:
        assert sorted(file) == ["W/t", "W/v", "b/t", "epoch", "t"] and file["W/v"][()] is None


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_an_entry_of_none_counts_as_missing_where_there_is_a_value(protocol):
    file, lazy, shaped = io.BytesIO(), L.Linear(1, nobias=True), L.Linear(1, 1, nobias=True, initialW=3)
    with zipfile.ZipFile(file, "w") as archive, archive.open("W.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(entry, {"descr": "|O", "fortran_order": False, "shape": ()})
        pickle.dump(np.array(None), entry, protocol)
    load_npz(file, lazy)
    assert_refused(file, shaped, "W was saved uninitialized")
    load_npz(file, shaped, strict=False)
    assert (lazy.W.array, shaped.W.item()) == (None, 3)


@pytest.mark.parametrize("compression", [False, True])
def test_every_truncation_and_every_changed_byte_gives_an_error_or_the_right_values(compression):
    link, file = L.Linear(3, 2, initial_bias=1), io.BytesIO()
    save_npz(file, link, compression)
    data, untouched, expected = file.getvalue(), contents(L.Linear(2)), contents(link)
    places = range(len(data))
    flips = [data[:i] + bytes([data[i] ^ bits]) + data[i + 1 :] for i in places for bits in (1, 8, 255)]
    for damaged in [*(data[:i] for i in places), *flips]:
        loaded = L.Linear(2)
        try:
            load_npz(io.BytesIO(damaged), loaded)
        except ValueError as error:
            assert str(error).startswith("load_npz: the file ") and contents(loaded) == untouched
        else:
            assert contents(loaded) == expected


def test_damage_deep_in_large_arrays_names_each_key():
    model, file = minigrad.ChainList(*(L.Linear(100, 100) for _ in range(3))), io.BytesIO()
    save_npz(file, model, compression=False)
    data, loaded = file.getvalue(), minigrad.ChainList(*(L.Linear(100) for _ in range(3)))
    for link in model[1:]:
        data = data.replace(link.W.array[90].tobytes(), bytes(400))
    assert_refused(io.BytesIO(data), loaded, r"whole npz file:\n  1/W is damaged: .*\n  2/W is damaged: ")


def test_values_are_converted_unless_the_dtype_cannot_hold_them():
    link = L.Linear(2, 1, initialW=7)
    link.add_persistent("counts", np.zeros(1, np.uint8))
    file = npz(W=np.ones((1, 2)), b=[1e300], counts=[-1])
    assert_refused(file, link, r"b must fit in float32, got 1e\+300\n  counts must fit in uint8, got -1")
    load_npz(npz(W=np.array([[-np.inf, np.nan]], ">f4"), b=[0.1], counts=[255]), link)
    np.testing.assert_array_equal(link.W.array, np.array([[-np.inf, np.nan]], "f"), strict=True)
    assert (link.b.item(), link.counts.item()) == (np.float32(0.1), 255)


def test_a_tied_parameter_with_no_shape_yet_takes_only_one():
    model = minigrad.ChainList(L.Linear(2, nobias=True), L.Linear(2, nobias=True))
    model[1].W = model[0].W
    file = npz(**{"0/W": np.ones((2, 3)), "1/W": np.ones((2, 1))})
    assert_refused(file, model, r"1/W must have shape \(2, 3\), as it is tied to 0/W, got \(2, 1\)")


def test_another_optimizers_file_changes_nothing():
    link = L.Linear(3, 1)
    theirs = MomentumSGD().setup(link)
    theirs.update(link, normal(1, 3))
    assert_refused(saved(theirs), Adam().setup(link), r"fit this Adam:\n  W/m is missing\n  b/m is missing$")


def test_a_custom_rule_is_saved_and_loaded():
    make, link = record_optimizers.a_formula_of_ones_own, L.Linear(3, 1)
    optimizer, resumed = make(minigrad, link), make(minigrad, L.Linear(3, 1))
    optimizer.update(link, np.full((1, 3), 2, "f"))
    load_npz(saved(optimizer), resumed)
    assert resumed.target.W.update_rule.state["h"].tolist() == [[5, 5, 5]]


def test_ctrl_c_while_the_values_are_written_lets_the_load_finish():
    class Interrupted(minigrad.Link):
        def __setattr__(self, name, value):
            if name == "count" and value == 5 and interrupts:
                raise interrupts.pop()
            super().__setattr__(name, value)

    link, interrupts = Interrupted(), [KeyboardInterrupt()]
    for name in ("before", "count", "later"):
        link.add_persistent(name, 0)
    with pytest.raises(KeyboardInterrupt):
        load_npz(saved({"before": 4, "count": 5, "later": 6}), link)
    assert (link.before, link.count, link.later) == (4, 5, 6)


def test_bad_arguments():
    file = saved(minigrad.Link())
    for arguments, pattern in [
        ((None, minigrad.Link()), "file must be a path or a file"),
        ((file, L.Linear), "obj must be a link or an optimizer, or have serialize, got type"),
        ((file, minigrad.Link(), False), "path must be a string, got bool"),
        ((file, minigrad.Link(), "", True, [3]), "ignore_names must be a key, a function or a list"),
    ]:
        with pytest.raises(TypeError, match=f"load_npz: {pattern}"):
            load_npz(*arguments)
