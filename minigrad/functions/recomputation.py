"""Trading time for memory: a stretch of the graph is dropped, and built again by the backward."""

from collections.abc import Callable, Sequence
from typing import Any

from minigrad._errors import bad_type, bad_value
from minigrad.backends.settings import config, force_backprop_mode, using_config
from minigrad.engine import Arrays, FunctionNode, Gradients, Indexes, Tensor, Variable, Variables, grad
from minigrad.engine.graph import Section
from minigrad.functions._arguments import on_device, variable
from minigrad.functions.noise.ops import repeatable_draws


class Forget(FunctionNode):
    """Stands for a whole Section. Its inputs are the arguments, and then what the section captured."""

    def __init__(self, func: Callable[..., Any], count: int, results: Arrays, draws: list[Any]) -> None:
        self.func, self.count, self.results, self.draws = func, count, results, draws
        self.winograd = config.winograd

    def forward(self, inputs: Arrays) -> Arrays:
        self.retain_inputs(range(self.count))
        results, self.results = self.results, ()
        return results

    def backward(self, indexes: Indexes, grads: Variables) -> Gradients:
        with (
            force_backprop_mode(),
            using_config("in_recomputing", True),
            using_config("winograd", self.winograd),
            repeatable_draws(self.draws, replay=True),
        ):
            section = Section(lambda *xs: _outputs(self.func(*xs)), self.get_retained_inputs())
            sources = section.sources()
        if [x.shape for x in sources] != [x.shape for x in self.inputs] or len(section.outputs) != len(grads):
            raise bad_value("forget", "func", "do the same at every call", "another graph the second time")
        outputs, seeds = zip(*((y, g) for y, g in zip(section.outputs, grads) if g is not None))
        wanted = [sources[i] for i in indexes]
        return grad(outputs, wanted, seeds, enable_double_backprop=config.enable_backprop)


@on_device("xs")
def forget(func: Callable[..., Any], *xs: Tensor) -> Any:
    """`func(*xs)`, keeping none of the values in between: the backward calls `func` again.

    `func` returns a Variable or a tuple of them. Parameters and other Variables that it uses get their
    gradients too, at every order. `dropout` and `gaussian` repeat their draws in the second call. In all else
    `func` must do the same each time, and can read `config.in_recomputing` to skip its side effects.
    """
    if not callable(func):
        raise bad_type("forget", "func", "be callable", type(func).__name__)
    inputs = tuple(variable("forget", f"xs[{i}]", x) for i, x in enumerate(xs))
    if config.enable_backprop and inputs:
        draws: list[Any] = []
        with repeatable_draws(draws, replay=False):
            section = Section(lambda *xs: _outputs(func(*xs)), inputs)
        node = Forget(func, len(inputs), tuple(y.array for y in section.outputs), draws)
        outputs = node.apply((*inputs, *section.captured))
    else:
        outputs = _outputs(func(*inputs))
    return outputs[0] if len(outputs) == 1 else outputs


def _outputs(result: Any) -> Variables:
    outputs: Sequence[Any] = result if isinstance(result, tuple) and result else (result,)
    for y in outputs:
        if not isinstance(y, Variable):
            raise bad_type("forget", "func", "return a Variable or a tuple of them", type(y).__name__)
    return tuple(outputs)
