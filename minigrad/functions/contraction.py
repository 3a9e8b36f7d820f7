"""Einstein summation, as a sequence of matrix products."""

import functools
import itertools
import math
import re
import string
from typing import Any, NamedTuple

import numpy as np

from minigrad._errors import bad_value, integer
from minigrad.backends.devices import sum_dtype
from minigrad.backends.placement import one_device
from minigrad.engine import Variable
from minigrad.functions import sums
from minigrad.functions._arguments import floats
from minigrad.functions.linear_algebra import matmul
from minigrad.functions.shape import cast, reshape, transpose

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"
# An axis's letter. Under an ellipsis, its distance from the end of the ellipsis.
Label = str | int


class _Term(NamedTuple):
    x: Variable
    labels: list[Label]

    def arranged(self, *groups: list[Label]) -> Variable:
        """The operand with one axis for each group of labels. The other labels are summed over."""
        sizes, kept = dict(zip(self.labels, self.x.shape)), [label for group in groups for label in group]
        others = [label for label in self.labels if label not in kept]
        x = transpose(self.x, [self.labels.index(label) for label in kept + others])
        x = sums.sum(x, tuple(range(len(kept), x.ndim))) if others else x
        return reshape(x, [math.prod(sizes[label] for label in group) for group in groups])


def einsum(*operands: Any) -> Variable:
    """`numpy.einsum` of floats: `einsum("ij,jk->ik", a, b)`, or `einsum(a, [0, 1], b, [1, 2], [0, 2])`.

    Operands are multiplied two at a time, first the pair whose product is smallest.
    """
    subscripts, given = _split(operands)
    xs = [floats("einsum", f"operand {i}", x) for i, x in enumerate(given)]
    inputs, output = _labels(subscripts, xs)
    sizes: dict[Label, int] = {}
    for x, labels in zip(xs, inputs):
        own = dict(zip(labels, x.shape))
        for label, n in zip(labels, x.shape):
            if own[label] != n or (n != 1 and sizes.setdefault(label, n) != n):
                raise _bad_subscripts("the axes of one label", "have one size", subscripts, xs)
    dtype = np.result_type(*(x.dtype for x in xs))
    with one_device("einsum", [(f"operand {i}", x.array) for i, x in enumerate(xs)]):
        terms = [_simplified(cast(x, sum_dtype(dtype)), labels) for x, labels in zip(xs, inputs)]
        while len(terms) > 1:
            candidates = itertools.combinations(range(len(terms)), 2)
            pairs = {pair: _remaining(terms, pair, output) for pair in candidates}
            i, j = min(pairs, key=lambda pair: math.prod(sizes[label] for label in pairs[pair]))
            terms[i] = _product(terms[i], terms.pop(j), pairs[i, j], sizes)
        y = terms[0].arranged([label for label in output if label in sizes])
        return cast(reshape(y, [sizes.get(label, 1) for label in output]), dtype)


def _split(operands: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """The subscripts as text, and the arrays."""
    if len(operands) < 2:
        raise bad_value("einsum", "operands", "be subscripts and arrays", f"{len(operands)} arguments")
    if isinstance(operands[0], str):
        return operands[0].replace(" ", ""), operands[1:]

    def letter(label: Any) -> str:
        if label is not ... and not 0 <= integer("einsum", "a label", label) < len(_LETTERS):
            raise bad_value("einsum", "a label", f"be in [0, {len(_LETTERS)})", label)
        return "..." if label is ... else _LETTERS[label]

    subscripts = ",".join("".join(map(letter, labels)) for labels in operands[1::2])
    if len(operands) % 2:
        return f"{subscripts}->{''.join(map(letter, operands[-1]))}", operands[:-1:2]
    return subscripts, operands[::2]


def _bad_subscripts(name: str, rule: str, subscripts: str, xs: list[Variable]) -> ValueError:
    return bad_value("einsum", name, rule, f"{subscripts!r} and shapes {[x.shape for x in xs]}")


def _labels(subscripts: str, xs: list[Variable]) -> tuple[list[list[Label]], list[Label]]:
    refuse = functools.partial(_bad_subscripts, "the subscripts", subscripts=subscripts, xs=xs)

    def expanded(term: str, extra: int) -> list[Label]:
        before, dots, after = term.partition("...")
        return [*before, *range(extra if dots else 0, 0, -1), *after]

    left, arrow, right = subscripts.partition("->")
    terms = left.split(",")
    if len(terms) != len(xs) or not all(re.fullmatch(_TERM, term) for term in [*terms, right]):
        raise refuse("be letters, with at most one ellipsis, for each operand")
    extras = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, xs)]
    inputs = list(map(expanded, terms, extras))
    if any(len(labels) != x.ndim for labels, x in zip(inputs, xs)):
        raise refuse("have a letter for each axis")
    if not arrow:
        right = "..." + "".join(letter for letter in _LETTERS if left.count(letter) == 1)
    if any(letter not in left or right.count(letter) > 1 for letter in right.replace("...", "")):
        raise refuse("give the output only letters of the operands, each once")
    if max(extras) and "..." not in right:
        raise refuse("keep the ellipsis in the output")
    return inputs, expanded(right, max(extras))


def _simplified(x: Variable, labels: list[Label]) -> _Term:
    """The term with diagonals taken for repeated labels, and without axes of size 1, which broadcast."""
    labels = [label for label, n in zip(labels, x.shape) if n != 1]
    x, distinct = reshape(x, [n for n in x.shape if n != 1]), list(dict.fromkeys(labels))
    if distinct != labels:
        grid = np.ix_(*(np.arange(x.shape[labels.index(label)]) for label in distinct))
        x = x[tuple(grid[distinct.index(label)] for label in labels)]
    return _Term(x, distinct)


def _remaining(terms: list[_Term], pair: tuple[int, int], output: list[Label]) -> list[Label]:
    """The labels of two terms that are still needed after their product."""
    needed = {*output, *(label for i, term in enumerate(terms) if i not in pair for label in term.labels)}
    a, b = (terms[i].labels for i in pair)
    return [label for label in dict.fromkeys(a + b) if label in needed]


def _product(a: _Term, b: _Term, remaining: list[Label], sizes: dict[Label, int]) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = [n for n in shared if n in remaining], [n for n in shared if n not in remaining]
    rows, columns = ([n for n in term.labels if n in remaining and n not in shared] for term in (a, b))
    left, right = a.arranged(batch, rows, inner), b.arranged(batch, inner, columns)
    labels = batch + rows + columns
    return _Term(reshape(matmul(left, right) if inner else left * right, [sizes[n] for n in labels]), labels)
