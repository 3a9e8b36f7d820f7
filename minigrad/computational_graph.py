"""A graph as Graphviz text."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from minigrad._errors import bad_type, bad_value, check_flags, one_of
from minigrad.engine import FunctionNode, Variable, VariableNode
from minigrad.engine.graph import node_of

__all__ = ["ComputationalGraph", "build_computational_graph"]

Node = VariableNode | FunctionNode
Style = Mapping[str, object] | str | None

_VARIABLE_STYLE = {"shape": "octagon", "fillcolor": "#E0E0E0", "style": "filled"}
_FUNCTION_STYLE = {"shape": "box", "fillcolor": "#6495ED", "style": "filled"}


@dataclasses.dataclass(eq=False)
class ComputationalGraph:
    """What `build_computational_graph` returns: `nodes`, and `edges` as (from, to) pairs of them."""

    nodes: list[Node]
    edges: list[tuple[Node, Node]]
    variable_style: Mapping[str, object]
    function_style: Mapping[str, object]
    rankdir: str
    show_name: bool

    def __post_init__(self) -> None:
        check_flags("ComputationalGraph", show_name=self.show_name)

    def dump(self, format: str = "dot") -> str:
        """The text for Graphviz's `dot`. The same graph always gives the same text."""
        one_of("dump", "format", format, ("dot",))
        numbers = {node: i for i, node in enumerate(self.nodes)}
        lines = [f"{numbers[node]} [{self._attributes(node)}];" for node in self.nodes]
        lines += [f"{numbers[source]} -> {numbers[target]};" for source, target in self.edges]
        return "\n".join([f"digraph graphname{{rankdir={self.rankdir};", *lines, "}\n"])

    def _attributes(self, node: Node) -> str:
        if isinstance(node, FunctionNode):
            label, style = str(node.label), {"shape": "box", **self.function_style}
        else:
            label = f"{node.shape}, {node.dtype}" if node.shape else str(node.dtype)
            if self.show_name and getattr(node, "name", None) is not None:
                label = f"{node.name}: {label}"
            style = {"shape": "oval", **self.variable_style}
        # In a record, some more characters divide the label into fields.
        special = "{}|<>" if style["shape"] in ("record", "Mrecord") else ""
        pairs = [f"label={_quoted(label.replace('&', '&amp;'), special)}"]
        for key, value in style.items():
            pairs.append(f"{key if key.isidentifier() else _quoted(key)}={_quoted(str(value))}")
        return ",".join(pairs)


def _quoted(text: str, special: str = "") -> str:
    escaped = "".join(f"\\{c}" if c in f'\\"{special}' else c for c in text.replace("\0", " "))
    return '"' + "\\n".join(escaped.splitlines()) + '"'


def build_computational_graph(
    outputs: Any,
    remove_split: bool = True,
    variable_style: Style = "default",
    function_style: Style = "default",
    rankdir: str = "TB",
    remove_variable: bool = False,
    show_name: bool = True,
) -> ComputationalGraph:
    """The recorded ops and the variables that lead to `outputs`: a Variable or an op, or several.

    A style is a dict of Graphviz attributes, or None for a plain look. `rankdir` is "TB", "BT", "LR" or "RL".
    `remove_variable` leaves only the ops, and `show_name` puts a variable's name before its shape and dtype.
    """
    op = "build_computational_graph"
    check_flags(op, remove_split=remove_split, remove_variable=remove_variable, show_name=show_name)
    one_of(op, "rankdir", rankdir, ("TB", "BT", "LR", "RL"))
    if not remove_split:
        raise bad_value(op, "remove_split", "be True", remove_split)
    nodes: list[Node] = []
    for output in [outputs] if isinstance(outputs, Variable | FunctionNode) else outputs:
        if not isinstance(output, Variable | FunctionNode):
            raise bad_type(op, "each output", "be a Variable or a FunctionNode", type(output).__name__)
        nodes.append(node_of(output) if isinstance(output, Variable) else output)

    sources: dict[Node, list[Node]] = {}
    for node in nodes:  # The list grows during the loop.
        if node not in sources:
            before = node.inputs if isinstance(node, FunctionNode) else [node.creator]
            sources[node] = [source for source in before if source is not None]
            nodes += sources[node]
    if remove_variable:
        sources = {
            node: [creator for x in inputs for creator in sources[x]]
            for node, inputs in sources.items()
            if isinstance(node, FunctionNode)
        }
    edges = list(dict.fromkeys((source, node) for node in sources for source in sources[node]))
    variable_style = _style("variable_style", variable_style, _VARIABLE_STYLE)
    function_style = _style("function_style", function_style, _FUNCTION_STYLE)
    return ComputationalGraph(list(sources), edges, variable_style, function_style, rankdir, show_name)


def _style(name: str, given: Style, default: Mapping[str, object]) -> Mapping[str, object]:
    if given is None or isinstance(given, Mapping):
        return given or {}
    if given != "default":
        raise bad_value("build_computational_graph", name, "be a dict, None or 'default'", repr(given))
    return default
