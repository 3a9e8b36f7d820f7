import re

import numpy as np
import pytest

import minigrad.functions as F
from minigrad import Variable
from minigrad.computational_graph import build_computational_graph

STRING = r'"(?:[^"\\\n]|\\.)*"'


def parsed(text):
    """The labels and the edges between them. Any line that is not in this part of the DOT grammar fails."""
    first, *lines, last = text.splitlines()
    assert re.fullmatch(r"digraph graphname\{rankdir=[A-Z]{2};", first) and last == "}"
    labels, edges = {}, []
    for line in lines:
        if node := re.fullmatch(rf"(\d+) \[label=({STRING})(?:,\w+={STRING})*\];", line):
            labels[node[1]] = node[2][1:-1]
        else:
            edges.append(tuple(labels[end] for end in re.fullmatch(r"(\d+) -> (\d+);", line).groups()))
    return sorted(labels.values()), sorted(edges)


def diamond():
    hidden = F.exp(Variable(np.ones(2, np.float32), name="x"))
    hidden.name = "h"
    return F.concat([F.tanh(hidden), hidden, hidden], axis=0)


def test_the_edges_and_the_names_of_variables_that_are_gone():
    x, h, plain = "x: (2,), float32", "h: (2,), float32", "(2,), float32"
    expected = [(x, "Exp"), ("Exp", h), (h, "Tanh"), ("Tanh", plain), (plain, "Concat"), (h, "Concat")]
    text = build_computational_graph([diamond()]).dump()
    assert parsed(text)[1] == sorted([*expected, ("Concat", "(6,), float32")])
    assert text == build_computational_graph(diamond()).dump()
    assert "x:" not in build_computational_graph(diamond(), show_name=False).dump()


def test_ops_alone():
    text = build_computational_graph(diamond(), remove_variable=True, function_style={"color": "red"}).dump()
    assert parsed(text)[1] == [("Exp", "Concat"), ("Exp", "Tanh"), ("Tanh", "Concat")]
    assert text.count('color="red"') == 3


@pytest.mark.parametrize(
    ("name", "style", "label"),
    [
        ('a"]; 0 -> 0; \\', None, r"a\"]; 0 -> 0; \\"),
        ("two\nlines &lt; \\N", "default", r"two\nlines &amp;lt; \\N"),
        ("{a|<b>}", {"shape": "record"}, r"\{a\|\<b\>\}"),
    ],
)
def test_names_are_escaped(name, style, label):
    graph = build_computational_graph([Variable(np.ones(()), name=name)], variable_style=style)
    assert parsed(graph.dump()) == ([f"{label}: float64"], [])


def test_a_long_chain():
    y = Variable(np.ones(1))
    for _ in range(5000):
        y = -y
    assert build_computational_graph(y).dump().count("->") == 10000


def test_bad_arguments():
    with pytest.raises(TypeError, match="each output must be a Variable or a FunctionNode, got ndarray"):
        build_computational_graph([np.ones(1)])
    with pytest.raises(ValueError, match="rankdir must be one of"):
        build_computational_graph([], rankdir="up")
