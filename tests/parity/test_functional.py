"""`minigrad.functional` beside `torch.autograd.functional`, with the same arguments."""

import numpy as np
import pytest

import minigrad
import minigrad.functions as F

torch = pytest.importorskip("torch")
tree_map = pytest.importorskip("torch.utils._pytree").tree_map

A, B, U, V = (np.random.default_rng(i).normal(size=s) for i, s in enumerate([(2, 3), (3,), (2, 3), (3,)]))
CASES = [
    ("vjp", lambda m, a: m.tanh(a), A, U),
    ("vjp", lambda m, a, b: (m.tanh(a * b), m.exp(b)), (A, B), (U, V)),
    ("vjp", lambda m, a, b: m.sum(a * a), (A, B)),
    ("jvp", lambda m, a: (m.tanh(a), m.sum(a * a)), A, U),
    ("jvp", lambda m, a, b: m.tanh(a * b), (A, B), (U, V)),
    ("jvp", lambda m, a: (m.exp(a),), (B[:1],)),
    ("hvp", lambda m, a: m.sum(m.tanh(a)), A, U),
    ("hvp", lambda m, a, b: m.sum(m.tanh(a * b)), (A, B), (U, V)),
    ("jacobian", lambda m, a: m.tanh(a @ a.T), A),
    ("jacobian", lambda m, a: (m.tanh(a), m.sum(a)), A),
    ("jacobian", lambda m, a, b: (m.tanh(a * b), m.exp(b)), (A, B)),
    ("hessian", lambda m, a: m.sum(m.tanh(a @ a.T)).reshape(1), A),
    ("hessian", lambda m, a: m.sum(a), (A,)),
    ("hessian", lambda m, a, b: m.sum(m.tanh(a * b)), (A, B)),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_values_and_nesting_of_tuples_are_torchs(case):
    name, func, *arguments = case
    got = getattr(minigrad.functional, name)(lambda *xs: func(F, *xs), *arguments)
    theirs = getattr(torch.autograd.functional, name)
    expected = theirs(lambda *xs: func(torch, *xs), *tree_map(torch.tensor, arguments))
    got = tree_map(lambda x: torch.tensor(x.array), got)
    assert tree_map(lambda x: x.shape, got) == tree_map(lambda x: x.shape, expected)
    torch.testing.assert_close(got, expected, rtol=1e-12, atol=1e-12)
