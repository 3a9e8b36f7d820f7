"""Extensions that look at the model and its optimizers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from minigrad._errors import bad_value
from minigrad.backends.placement import device_scope
from minigrad.backends.settings import config
from minigrad.computational_graph import build_computational_graph
from minigrad.engine import Variable
from minigrad.training.extension import PRIORITY_WRITER, Extension, make_extension


class DumpGraph(Extension):
    """After the first update, writes the graph of the Variable reported as `root_name`, for Graphviz's `dot`.

    The file is "cg.dot", unless `filename` or its older spelling `out_name` says otherwise.
    """

    default_name = "dump_graph"

    def __init__(
        self,
        root_name: str,
        filename: str | None = None,
        variable_style: Any = None,
        function_style: Any = None,
        *,
        out_name: str = "cg.dot",
    ) -> None:
        self._root_name, self._filename, self._is_done = root_name, filename or out_name, False
        styles = variable_style, function_style
        self._styles: Any = ["default" if style is None else style for style in styles]
        self._setting: bool | None = None

    def initialize(self, trainer: Any) -> None:
        if not self._is_done:
            self._setting, config.keep_graph_on_report = config.keep_graph_on_report, True

    def trigger(self, trainer: Any) -> bool:
        """Whether the graph is still to be written."""
        return not self._is_done

    def __call__(self, trainer: Any) -> None:
        if self._is_done:  # A user's trigger may fire again, but the graph is kept only once.
            return
        self.finalize()
        if not isinstance(root := trainer.observation.get(self._root_name), Variable):
            keys = [key for key, value in trainer.observation.items() if isinstance(value, Variable)]
            raise bad_value("DumpGraph", "root_name", f"be one of {keys}", repr(self._root_name))
        if trainer.is_writer:
            text = build_computational_graph([root], True, *self._styles).dump()
            Path(trainer.out, self._filename).write_text(text, "utf-8")
        self._is_done = True

    def finalize(self) -> None:
        if self._setting is not None:
            config.keep_graph_on_report, self._setting = self._setting, None

    def serialize(self, serializer: Any) -> None:
        self._is_done = serializer("_flag_called", self._is_done)


class FailOnNonNumber(Extension):
    """Raises a RuntimeError that names the parameter, once one holds NaN or infinity."""

    def __call__(self, trainer: Any) -> None:
        for name, optimizer in trainer.updater.get_all_optimizers().items():
            for path, param in optimizer.target.namedparams(include_uninit=False):
                with device_scope(param.array):
                    if not param.xp.isfinite(param.array).all():
                        raise RuntimeError(f"FailOnNonNumber: {name}{path} holds NaN or infinity")


def observe_value(observation_key: str, target_func: Callable[[Any], Any]) -> Callable[[Any], None]:
    """An extension that reports `target_func(trainer)`, by default each epoch."""

    @make_extension(trigger=(1, "epoch"), priority=PRIORITY_WRITER)
    def _observe_value(trainer: Any) -> None:
        trainer.observation[observation_key] = target_func(trainer)

    return _observe_value


def observe_lr(optimizer_name: str = "main", observation_key: str = "lr") -> Callable[[Any], None]:
    """`observe_value` of an optimizer's `lr`."""
    return observe_value(observation_key, lambda trainer: trainer.updater.get_optimizer(optimizer_name).lr)
