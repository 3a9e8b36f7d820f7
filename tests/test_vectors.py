"""Replays outputs and gradients that Chainer and Paddle gave."""

import json
from pathlib import Path

import numpy as np
import pytest

import minigrad
import minigrad.functions as F
from minigrad import Variable
from minigrad.testing import assert_allclose

from .transfer import through

FOLDER = Path(__file__).parent / "vectors"


PEERS = {"chainer": F, "chainer5b4": F, "paddle": minigrad.compat.paddle}
ALL = [(peer, case) for peer in PEERS for case in json.loads((FOLDER / f"{peer}.json").read_text())]


@pytest.mark.parametrize(("peer", "case"), [pytest.param(p, c, id=f"{p}-{c['id']}") for p, c in ALL])
def test_replay(peer, case, implementation, device):
    with np.load(FOLDER / f"{peer}.npz") as file:
        arrays = dict(file)
    # Paddle rounds eps to float32.
    tolerance = 1e-5 if case["dtype"] == "float32" else 1e-6 if peer == "paddle" else 1e-10

    def check(actual, key):
        assert actual.shape == arrays[key].shape
        assert_allclose(actual, arrays[key], tolerance, tolerance)

    inputs = [
        Variable(arrays[key]) if grad else arrays[key] for key, grad in zip(case["inputs"], case["grads"])
    ]
    named = dict(zip(case["input_names"], inputs))
    y = through(device, getattr(PEERS[peer], case["op"]))(**named, **case["kwargs"])
    check(y, case["y"])

    wanted = [i for i, key in enumerate(case["grads"]) if key]  # None where the peer's is wrong.
    leaves, gy = [inputs[i] for i in wanted], Variable(arrays[case["gy"]])
    gradients = minigrad.grad([y], leaves, [gy], enable_double_backprop=True)
    for i, gradient in zip(wanted, gradients):
        check(gradient, case["grads"][i])

    if second := case.get("second"):
        seeds = [arrays[second["u"][i]] for i in wanted]
        keys = [second["grads"][i] for i in wanted] + [second["grad_gy"]]
        for gradient, key in zip(minigrad.grad(gradients, [*leaves, gy], seeds, unused="zeros"), keys):
            if key:
                check(gradient, key)
    for name, key in case.get("after", {}).items():
        check(named[name], key)
