"""`F.einsum` agrees with NumPy's on which subscripts are right, and on what they give."""

import numpy as np
import pytest

import minigrad.functions as F


def test_random_subscripts(rng):
    sizes, accepted = {"a": 2, "b": 3, "C": 4, "d": 1, "e": 0}, 0

    def term(letters):
        letters = list(letters)
        if rng.random() < 0.3:
            letters.insert(rng.integers(len(letters) + 1), "...")
        return letters

    def axes(label):
        if label == "...":
            return [2, rng.choice([1, 3])][rng.integers(3) :]
        return [sizes[label] if rng.random() < 0.9 else 1]

    for _ in range(600):
        terms = [term(rng.choice(list("aabbCCde"), rng.integers(4))) for _ in range(rng.integers(1, 5))]
        subscripts = ",".join(map("".join, terms))
        if rng.random() < 0.6:
            subscripts += "->" + "".join(term(rng.permutation(list("abCd"))[: rng.integers(3)]))
        xs = [rng.normal(size=[n for label in labels for n in axes(label)]) for labels in terms]
        try:
            expected = np.einsum(subscripts, *xs)
        except ValueError:
            with pytest.raises(ValueError, match=r"^einsum: "):
                F.einsum(subscripts, *xs)
        else:
            accepted += 1
            y = F.einsum(subscripts, *xs).array
            np.testing.assert_allclose(y, expected, atol=1e-12, err_msg=subscripts, strict=True)
    assert accepted > 250


@pytest.mark.parametrize("output", [[], [[2, ..., 0]]])
def test_lists_of_labels_and_mixed_dtypes(output, rng):
    operands = [rng.normal(size=(5, 2, 3)), [..., 0, 30], np.ones((3, 4), np.float32), [30, 2], *output]
    np.testing.assert_allclose(F.einsum(*operands).array, np.einsum(*operands), strict=True)


def test_no_outer_product_is_made_where_another_order_avoids_it():
    a, b = np.ones((1000, 1000)), np.ones(1000)
    assert F.einsum("ij,kl,j,l,i,k", a, a, b, b, b, b).item() == 1e12
