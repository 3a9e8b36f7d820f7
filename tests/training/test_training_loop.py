"""Iterators, batches and reports. test_programs.py compares their ordinary results with Chainer's."""

import numpy as np
import pytest
from minigrad.iterators import SerialIterator

import minigrad
from minigrad import Reporter, Variable, report
from minigrad.dataset import concat_examples
from minigrad.testing import assert_allclose

from ..backends.test_configuration import on_another_thread


def test_an_iterator_resumes_from_a_file(tmp_path):
    first, second = (SerialIterator(range(10), 3, repeat=False) for _ in range(2))
    seen = first.next()
    minigrad.serializers.save_npz(tmp_path / "iterator.npz", first)
    minigrad.serializers.load_npz(tmp_path / "iterator.npz", second)
    rest = list(second)
    assert rest == list(first) and sorted(np.concatenate([seen, *rest])) == list(range(10))
    second.reset()
    assert (second.epoch, second.previous_epoch_detail, len(list(second))) == (0, None, 4)


def test_an_empty_data_set_has_no_batches():
    assert list(SerialIterator([], 2, repeat=False)) == []


def test_examples_are_padded_and_sent_to_a_device(device):
    batch = [{"x": np.float32([1]), "t": 0}, {"t": 1, "x": np.float32([2, 3])}]
    sent = concat_examples(batch, device, {"x": -1, "t": None})
    assert_allclose(sent["x"], [[1, -1], [2, 3]], 0, 0)
    assert sent["x"].dtype == np.float32 and Variable(sent["t"]).device == device
    assert_allclose(concat_examples([sent["x"][0, :1], sent["x"][1]], padding=0), [[1, 0], [2, 3]], 0, 0)


@pytest.mark.parametrize(
    ("call", "error", "pattern"),
    [
        (lambda: SerialIterator([1], 0), ValueError, "batch_size must be at least 1"),
        (lambda: SerialIterator([], 1).next(), ValueError, "an epoch that repeats must have examples"),
        (lambda: SerialIterator([1], 1, True, True, max), ValueError, "shuffle must be None"),
        (lambda: SerialIterator("abcd", 9, order_sampler=lambda o, _: o[1:]).next(), ValueError, "3 indexes"),
        (lambda: concat_examples([]), ValueError, "batch must have examples"),
        (lambda: concat_examples([(1, 2), (1,)]), ValueError, r"batch\[1\] must have the entries \[0, 1\]"),
        (lambda: concat_examples([(1, 2)], padding=(0,)), ValueError, "padding must have the entries"),
        (lambda: concat_examples([(0, [1]), (0, [1, 2])]), ValueError, r"entry 1 must .* \(1,\) and \(2,\)"),
        (lambda: concat_examples([None]), TypeError, "must be arrays or numbers, got NoneType"),
    ],
)
def test_bad_arguments(call, error, pattern):
    with pytest.raises(error, match=pattern):
        call()


def test_reports_go_to_the_innermost_scope_of_their_thread():
    outer, inner, link = Reporter(), {}, minigrad.Link()
    outer.add_observer("main", link)
    report({"lost": 0}, link)
    with outer:
        report({"a": 1}, link)
        with pytest.raises(KeyError, match="add_observer"), minigrad.report_scope(inner):
            report({"b": 2})
            report({"c": 3}, minigrad.Link())
        on_another_thread(lambda: report({"lost": 0}))
        assert minigrad.get_current_reporter() is outer
    assert (outer.observation, inner) == ({"main/a": 1}, {"b": 2})
    with pytest.raises(IndexError, match="no current Reporter"):
        minigrad.get_current_reporter()


@pytest.mark.parametrize("keep", [False, True])
def test_a_report_holds_the_graph_only_on_request(keep):
    loss = Variable(np.ones(1)) * 2
    with Reporter() as reporter, minigrad.using_config("keep_graph_on_report", keep):
        report({"loss": loss})
    assert reporter.observation["loss"].item() == 2 and loss.creator is not None
    assert (reporter.observation["loss"].creator is not None) == keep
