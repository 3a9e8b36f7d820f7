"""Links, optimizers and update rules that define `serialize`, as Chainer's do."""

import shutil

import numpy as np
import pytest

import minigrad
import minigrad.links as L
from minigrad.optimizers import SGD, MomentumSGD
from minigrad.serializers import load_npz
from minigrad.testing import assert_allclose

from ..vectors import record_files, record_methods
from .test_serializers import assert_refused, contents, npz, saved


class Counting(L.Linear):
    def __init__(self, value):
        super().__init__(2, 1, initialW=value)
        self.calls, self.seen, self.words, self.total = value, np.full(2, value), ["a"] * value, 2 * value

    def serialize(self, serializer):
        super().serialize(serializer)
        self.calls = serializer("calls", self.calls)
        serializer("seen", self.seen)
        self.words = serializer("words", self.words)
        self.total = float(minigrad.cuda.to_cpu(self.W.array).sum())


def model_of(value, device="cpu"):
    layers = minigrad.ChainList(Counting(value))
    return minigrad.Chain(a=L.Linear(2, 2, initialW=value), b=layers, c=L.Linear(1)).to_device(device)


def test_a_links_method_is_called_and_sees_what_its_base_has_loaded(device):
    file, model = saved(model_of(3, device)), model_of(1, device)
    keys = [f"b/0/{name}" for name in ("W", "b", "calls", "seen", "words")]
    assert sorted(key for key in np.load(file) if key[0] == "b") == keys
    load_npz(file, model)
    own = model.b[0]
    assert (own.calls, own.seen.tolist(), own.words, own.total) == (3, [3, 3], ["a"] * 3, 6)
    assert_allclose(model.a.W, np.full((2, 2), 3), 0, 0)


@pytest.mark.parametrize(
    ("key", "value", "pattern"),
    [
        ("b/0/words", None, "b/0/words is missing"),
        ("b/0/seen", np.zeros(3, int), r"seen must have shape \(2,\)"),
        ("c/b", np.zeros(3), r"c/b must have shape \(1,\)"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(key, value, pattern, device):
    source, model = model_of(3), model_of(1, device)
    source.c.W.initialize((1, 2))
    arrays = dict(np.load(saved(source))) | {key: value}
    W = model.a.W.array
    assert_refused(npz(**{key: array for key, array in arrays.items() if array is not None}), model, pattern)
    assert model.a.W.array is W and model.b[0].total == 2


def test_a_file_from_before_the_method_opens_without_strict():
    assert_refused(file := saved(L.Linear(2, 1, initialW=3)), link := Counting(1), "calls is missing")
    load_npz(file, link, strict=False)
    assert (link.calls, link.total) == (1, 6)


def test_a_snapshot_of_the_release_resumes_by_itself(tmp_path):
    (straight := record_methods.build(tmp_path / "straight", 8)).run()
    shutil.copy(record_files.FILES / "minigrad_methods.npz", tmp_path / "snapshot_iter_4")
    resumed = record_methods.build(tmp_path, 8)
    with pytest.warns(UserWarning, match="present values: .*b/calls, .*main/lr"):
        resumed.run()
    for pair in zip(*(t.updater.get_optimizer("main").target.params() for t in (resumed, straight))):
        assert_allclose(*pair, 1e-6, 1e-6)


def test_a_file_without_the_methods_keys_must_have_all_others(device):
    model = Counting(1).to_device(device)
    assert_refused(npz(W=np.float32([[3, 3]])), model, "b is missing")
    with pytest.warns(UserWarning, match="calls, seen, words"):
        load_npz(npz(W=np.float32([[3, 3]]), b=np.float32([2])), model)
    assert (model.b.item(), model.calls) == (2, 1)


class Growing(minigrad.ChainList):
    def serialize(self, serializer):
        for _ in range(len(self), serializer("length", len(self))):
            self.append(L.Linear(1, 1))
        super().serialize(serializer)
        if len(self) > 2:
            raise KeyboardInterrupt


def test_a_method_may_add_layers_and_its_error_removes_them():
    load_npz(saved(Growing(L.Linear(1, 1, initialW=4))), model := Growing())
    assert [layer.W.item() for layer in model] == [4]
    arrays = dict(np.load(saved(minigrad.ChainList(*(L.Linear(1, 1) for _ in range(3))))))
    with pytest.raises(KeyboardInterrupt):
        load_npz(npz(length=3, **arrays), model)
    assert [layer.W.item() for layer in model] == [4]


class Note:
    note = 0

    def serialize(self, serializer):
        self.note = serializer("note", self.note)


@pytest.mark.parametrize("bases", [(Note, L.Linear), (L.Linear, Note)])
def test_a_method_that_does_not_call_its_base_loses_no_weights(bases):
    source, link = (type("Noted", bases, {})(1, 1, initialW=value) for value in (5, 0))
    source.note = 7
    load_npz(saved(source), link)
    assert (link.note, link.W.item()) == (7, 5)


def test_chainers_file_of_such_a_link_has_no_weights():
    load_npz(npz(note=7), link := type("Noted", (Note, L.Linear), {})(1, 1, initialW=5))
    assert (link.note, link.W.item()) == (7, 5)


def test_optimizers_and_rules():
    class Rule(Note, type(MomentumSGD().create_update_rule())):
        pass

    class Scheduled(SGD):
        def create_update_rule(self):
            return Rule(MomentumSGD().hyperparam)

        def serialize(self, serializer):
            super().serialize(serializer)
            self.lr = serializer("lr", self.lr)

    source, optimizer = (Scheduled(lr).setup(L.Linear(1, 1)) for lr in (0.5, 0.1))
    source.update(source.target, np.ones((1, 1), "f"))
    source.target.W.update_rule.note = 7
    load_npz(saved(source), optimizer)
    assert contents(optimizer) == contents(source)
    assert (optimizer.lr, optimizer.t, optimizer.target.W.update_rule.note) == (0.5, 1, 7)


@pytest.mark.parametrize("link", [None, L.Linear(1, 1)])
def test_any_object_can_call_a_links_method(link):
    class Holder:
        def serialize(self, serializer):
            if serializer("has_link", self.link is not None):
                self.link = self.link or L.Linear(1, 1)
                self.link.serialize(serializer["link"])
                self.weight = self.link.W.item()

    source, holder = Holder(), Holder()
    source.link, holder.link = L.Linear(1, 1, initialW=3), link
    load_npz(saved(source), holder)
    assert holder.weight == 3


def test_a_custom_serializer():
    class Table:
        def __init__(self, values, path=""):
            self.values, self.path = values, path

        def __getitem__(self, key):
            return Table(self.values, f"{self.path}{key}/")

        def __call__(self, key, value):
            return self.values.setdefault(self.path + key, value)

    model_of(3).serialize(table := Table({}))
    (model := model_of(1)).serialize(table)
    assert contents(model.a) == contents(model_of(3).a) and (model.b[0].calls, model.b[0].total) == (3, 6)
