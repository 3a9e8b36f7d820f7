"""A validation score is that of the whole set, whatever the batches."""

import functools

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad import datasets, iterators
from minigrad.training.extensions import Evaluator

from ..op_table.row import normal

LOGITS = normal(11, 3, 2)
# For two positions of each example. Those of the third and the fourth are all ignored.
LABELS = np.int32([[0, 2, -1, -1, 1, 1, -1, 2, 0, 1, 2], [1, -1, -1, -1, 0, 2, 2, -1, 0, 0, 1]]).T
WEIGHTS = np.array([0.5, 0, 3])


@pytest.fixture(params=[1, 2, 4, 11])
def size(request):
    return request.param


def expected(weights=None, labels=LABELS, logits=LOGITS):
    """The loss and the accuracy, label by label."""
    pairs = [(y, t) for y, t in zip(logits.swapaxes(1, 2).reshape(-1, 3), labels.ravel()) if t != -1]
    losses = [(np.log(np.exp(y).sum()) - y[t]) * (1 if weights is None else weights[t]) for y, t in pairs]
    return pytest.approx([np.mean(losses), np.mean([y.argmax() == t for y, t in pairs])], rel=1e-12)


def scores(model, size, device=None, labels=LABELS):
    batches = iterators.SerialIterator(datasets.TupleDataset(LOGITS, labels), size, repeat=False)
    return [float(mean) for mean in Evaluator(batches, model, device=device)().values()]


def test_ignored_labels_and_class_weights(size, device):
    assert scores(L.Classifier(F.identity), size, device) == expected()
    model = L.Classifier(F.identity, lambda y, t: F.softmax_cross_entropy(y, t, class_weight=weights) * 1)
    weights = device.send(WEIGHTS)
    assert scores(model, size, device) == expected(WEIGHTS)
    model = L.Classifier(F.identity, functools.partial(F.softmax_cross_entropy, ignore_label=255))
    assert scores(model, size, device, LABELS.astype(np.uint8)) == expected()


def test_a_custom_score_that_is_nan_for_no_labels():
    def share(y, t):
        right = (y.array.argmax(1) == t)[t >= 0]
        return minigrad.Variable(np.array(right.mean() if right.size else np.nan))

    assert scores(L.Classifier(F.identity, accfun=share), 1) == expected()


def test_a_set_with_only_ignored_labels(device):
    assert scores(L.Classifier(F.identity), 4, device, np.full_like(LABELS, -1)) == [0, 0]


class Reporting(minigrad.Link):
    def forward(self, y, t):
        minigrad.report({"mean": F.mean(y), "weighed": (t.max(), t.max() + 1.0), "array": y}, self)


def test_other_values_count_by_their_examples(size):
    assert scores(Reporting(), size)[0] == pytest.approx(LOGITS.mean())


def test_batches_that_are_stacked_already_and_an_explicit_weight():
    batches = [(LOGITS[:10], np.array([1])), (LOGITS[10:], np.array([2]))]
    means = Evaluator(batches, Reporting(), lambda batch, device: batch)()
    assert means == pytest.approx({"main/mean": LOGITS.mean(), "main/weighed": (1 * 2 + 2 * 3) / 5})


def test_no_batch_waits_for_a_gpu(gpu, machine):
    batches = iterators.SerialIterator(datasets.TupleDataset(LOGITS, LABELS), 4, repeat=False)
    with minigrad.using_config("check_values", False):
        Evaluator(batches, L.Classifier(F.identity), device=gpu)()
    assert machine.reads == 0


class Handwritten(minigrad.Link):
    def forward(self, y, t):
        minigrad.report({"loss": F.softmax_cross_entropy(y, t), "accuracy": F.accuracy(y, t, -1)}, self)


def test_losses_say_how_many_labels_they_counted(size, device):
    assert scores(Handwritten(), size, device) == expected()
    padded = L.Classifier(F.identity, lambda y, t: F.softmax_cross_entropy(y, t, ignore_label=0))
    assert scores(padded, size, device, LABELS.clip(0)) == expected(labels=np.where(LABELS, LABELS, -1))

    by_rows = L.Classifier(F.identity, functools.partial(F.softmax_cross_entropy, normalize=False))
    assert scores(by_rows, size, device)[0] == pytest.approx(expected().expected[0] * 15 / 11)

    binary = L.Classifier(lambda y: y[:, 0], F.sigmoid_cross_entropy)
    binary.compute_accuracy, y, t = False, LOGITS[:, 0], LABELS.clip(-1, 1)
    assert scores(binary, size, device, t) == pytest.approx([(np.logaddexp(0, y) - t * y)[t >= 0].mean()])


def test_a_composed_loss_leaves_out_ignored_labels_whatever_the_accuracy(size, device):
    model = L.Classifier(F.identity, lambda y, t: F.softmax_cross_entropy(y, t) * 1)
    model.compute_accuracy = False
    assert scores(model, size, device) == pytest.approx(expected().expected[:1])
    model = L.Classifier(
        F.identity,
        lambda y, t: F.softmax_cross_entropy(y, t, ignore_label=255) * 1,
        functools.partial(F.accuracy, ignore_label=255),
    )
    assert scores(model, size, device, LABELS.astype(np.uint8)) == expected()


def test_there_may_be_more_classes_than_an_embedding_is_wide(size):
    def mean_label(y, t):
        return minigrad.Variable(np.array(t.mean()))

    model = L.Classifier(F.identity, mean_label, mean_label)
    assert scores(model, size, labels=np.arange(11)) == pytest.approx([5, 5])


def test_a_batch_that_is_a_list_of_stacked_arrays():
    model = L.Classifier(F.identity, F.mean_squared_error)
    model.compute_accuracy = False
    batches = [[part, 0 * part] for part in np.split(LOGITS, [10])]
    means = Evaluator(batches, model, converter=lambda batch, device: tuple(batch))()
    assert means["main/loss"] == pytest.approx((LOGITS**2).mean())
