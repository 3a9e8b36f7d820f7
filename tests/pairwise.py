"""Choosing a few of a test's combinations of parameters. `--all` runs every one."""

import collections
import itertools


def needless(items):
    """The items of tests marked `pairwise(*names)` that the others of the same test make up for.

    Those that stay have every value of every parameter, and every pair of values of the named ones. For a
    test of the op table, that holds for each op by itself.
    """
    groups = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("pairwise"):
            groups[item.function, id(item.callspec.params.get("cpu_row"))].append(item)
    return {item for group in groups.values() for item in _left_over(group)}


def _left_over(items):
    offers = {item: _combinations(item) for item in items}
    wanted = set().union(*offers.values())
    while wanted:
        wanted -= offers.pop(max(offers, key=lambda item: len(offers[item] & wanted)))
    return offers


def _combinations(item):
    values = {name: (name, v if isinstance(v, str) else id(v)) for name, v in item.callspec.params.items()}
    paired = [values[name] for name in item.get_closest_marker("pairwise").args]
    return {*values.values(), *itertools.combinations(paired, 2)}
