"""The check that a user's backward can be differentiated: its graph must hold all that it depends on.

The gradients of such a backward pass through a guard node. If a later backward pass reaches the guard and
needs a derivative of them, `probe.py` tests whether the recorded graph has that derivative.
"""

import functools
import types
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from minigrad._errors import bad_value
from minigrad.backends.devices import is_cuda
from minigrad.backends.settings import config
from minigrad.engine.backprop import call_backward
from minigrad.engine.function import Arrays, FunctionNode, Gradients, Indexes, Op, Variables
from minigrad.engine.variable import Variable, VariableNode, variable_at
from minigrad.functions._context import assigned
from minigrad.functions.tracing.probe import Probe
from minigrad.functions.tracing.tape import Step, is_floating, leaves, observed

_RULE = "compute with the Variables that it gets, to be differentiated"

_enabled = ContextVar("minigrad.audit", default=True)
# A context manager that turns the audit off, for code that checks derivatives itself.
unaudited = functools.partial(assigned, _enabled, False)
# The signatures that have passed, each with the sources and results that were tested.
_passed: set[Hashable] = set()


def guarded_backward(function: FunctionNode, indexes: Indexes, grads: Variables, array: Any) -> Gradients:
    """The recorded backward of `function`, which is audited if a later pass needs its derivative."""
    if not (_enabled.get() and config.check_values):
        return call_backward(function, indexes, grads, array)
    probe, steps = Probe(function, indexes, grads), list[Step]()
    with observed(steps.append):
        gradients = call_backward(function, indexes, grads, array)
    found = {k: gradient for k, gradient in enumerate(gradients) if gradient is not None}
    if not found:
        return gradients
    sources = [*function.inputs, *(g._node for g in grads if g is not None)]
    audit = _Audit(probe, steps, _constants(function, steps, sources, list(found.values())))
    found = _Guard(audit, list(found)).attach(found, sources)
    return [found.get(k) for k in range(len(gradients))]


class _Guard(Op):
    """The identity of some gradients. Its other inputs are the probe's sources."""

    def __init__(self, audit: "_Audit", results: list[int]) -> None:
        # For each gradient, the result of the audited backward that it comes from.
        self.audit, self.results = audit, results

    def attach(self, gradients: dict[int, Variable], sources: Sequence[VariableNode]) -> dict[int, Variable]:
        array = next(iter(gradients.values())).array  # Only the sources' places in the graph matter.
        outputs = self.apply([*gradients.values(), *(variable_at(node, array) for node in sources)])
        return dict(zip(gradients, outputs))

    def forward(self, inputs: Arrays) -> Arrays:
        return inputs[: len(self.results)]

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        count, found = len(self.results), {k: g for k, g in enumerate(grads) if g is not None}
        results = [self.results[k] for k in found]
        self.audit.check([i - count for i in indexes if i >= count], results)
        if config.enable_backprop:  # A later pass may want what this one did not.
            found = _Guard(self.audit, results).attach(found, self.inputs[count:])
        return [found.get(i) for i in indexes]


class _Audit:
    """The check of one call of a backward. Calls with the same code, ops and constants share the result."""

    def __init__(self, probe: Probe, steps: list[Step], constants: list[Any]) -> None:
        self.probe, self.has_arrays = probe, any(getattr(constant, "ndim", 0) for constant in constants)
        function, values = probe.function, list(map(_mask_values, constants))
        code = [value.__code__ for value in vars(function).values() if isinstance(value, types.FunctionType)]
        ops = [type(step.function) for step in steps]
        self.signature: Any = type(function), probe.indexes, tuple(probe.grads), *code, *ops, *values
        self.passed = set[Hashable]() if None in values else _passed

    def check(self, sources: list[int], results: list[int]) -> None:
        count = len(self.probe.function.inputs)
        for perturbed in ([i for i in sources if i >= count], [i for i in sources if i < count]):
            key = self.signature, tuple(perturbed), tuple(results)
            if perturbed and key not in self.passed:
                self._check(set(perturbed), results)
                if len(self.passed) > 1024:
                    self.passed.clear()
                self.passed.add(key)

    def _check(self, perturbed: set[int], results: list[int]) -> None:
        label = self.probe.function.label
        try:
            is_missing = self.probe.lacks_a_derivative(perturbed, results)
        except Exception as error:  # The op may refuse the points nearby.
            if not self.has_arrays:
                return
            raise bad_value(label, "backward", _RULE, f"arrays, and {error!r} in a test of them") from error
        if is_missing:
            got = "a gradient made of their arrays, or of an array that forward stored on self"
            raise bad_value(label, "backward", _RULE, got)


def _constants(
    function: FunctionNode, steps: list[Step], sources: list[VariableNode], results: list[Variable]
) -> list[Any]:
    """The floating numbers and arrays that entered the graph of a backward from outside it."""
    traced = {*sources, *(y._node for step in steps for y in step.outputs if y.creator is step.function)}
    inputs = [pair for step in steps for pair in zip(step.function.inputs, step.arrays)]
    inputs += [(y._node, y._array) for y in results]
    arrays = [array for node, array in inputs if node not in traced and node.creator is not function]
    options = [step.options for step in steps if not isinstance(step.function, _Guard)]
    return [constant for constant in (*arrays, *leaves(options)) if is_floating(constant)]


def _mask_values(constant: Any) -> Hashable:
    """The values of a number, or of a mask with at most two values other than 0. Otherwise None."""
    if is_cuda(constant):
        return None if constant.ndim else ()  # Reading it would make the host wait.
    array = np.asarray(constant)
    low, high = (array.min(), array.max()) if array.size else (0, 0)
    return (low, high) if ((array == low) | (array == high) | (array == 0)).all() else None
