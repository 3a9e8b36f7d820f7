"""Chainer's ways to import a name, and the errors for the names that are out of scope."""

import importlib
import pickle

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
import minigrad.links as L
from minigrad.compat.chainer import absent, paths


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("from minigrad.backends import cuda as x", minigrad.cuda),
        ("import minigrad.backends.cuda as x", minigrad.cuda),
        ("from minigrad.backends.cuda import to_cpu as x", minigrad.cuda.to_cpu),
        ("x = minigrad.link.Chain", minigrad.Chain),
        ("x = minigrad.sequential.Sequential", minigrad.Sequential),
        ("x = minigrad.function_node.grad", minigrad.grad),
        ("x = minigrad.function.no_backprop_mode", minigrad.no_backprop_mode),
        ("from minigrad.function import Function as x", minigrad.Function),
        ("from minigrad.variable import Parameter as x", minigrad.Parameter),
        ("from minigrad.initializers import normal; x = normal.HeNormal", minigrad.initializers.HeNormal),
        ("from minigrad.functions.math import sum; x = sum.sum", F.sum),
        ("x = minigrad.functions.array.transpose.transpose", F.transpose),
        ("from minigrad.functions.activation.relu import relu as x", F.relu),
        ("from minigrad.links.connection.linear import Linear as x", L.Linear),
        ("from minigrad.links.model.classifier import Classifier as x", L.Classifier),
    ],
)
def test_an_import_form(statement, expected):
    namespace = {"minigrad": minigrad}
    exec(statement, namespace)
    assert namespace["x"] is expected


def test_every_alias_is_its_target_and_replaces_no_function():
    for path, target in paths._TARGETS.items():
        if not path.startswith("minigrad.training."):  # Those need `install()`.
            assert importlib.import_module(path) is importlib.import_module(f"minigrad.{target}"), path
    assert pickle.loads(pickle.dumps([F.relu, F.huber_loss])) == [F.relu, F.huber_loss]


@pytest.mark.parametrize("path", absent._REASONS)
def test_a_name_that_is_out_of_scope_says_so_however_it_is_asked_for(path):
    module, _, name = path.rpartition(".")
    pattern = f"^{path}: .* out of minigrad's scope.*Coming from Chainer"
    assert not hasattr(importlib.import_module(module), name)
    with pytest.raises(AttributeError, match=pattern):
        getattr(importlib.import_module(module), name)
    for statement in (f"import {path}", f"from {module} import {name}", f"from {path}.inner import name"):
        with pytest.raises(ImportError, match=pattern):
            exec(statement)


def test_other_missing_names_get_the_usual_errors():
    with pytest.raises(AttributeError, match=r"module 'minigrad\.links' has no attribute 'Liner'"):
        L.Liner  # noqa: B018
    with pytest.raises(ImportError, match="cannot import name 'Serial'"):
        exec("from minigrad.iterators import Serial")


@pytest.mark.parametrize(
    "ask",
    [L.Linear(1, 1).to_chx, minigrad.Variable(np.ones(1)).to_chx, lambda: minigrad.get_device("native:0")],
)
def test_asking_for_chainerx(ask):
    with pytest.raises((NotImplementedError, ValueError), match="ChainerX is out of minigrad's scope"):
        ask()
