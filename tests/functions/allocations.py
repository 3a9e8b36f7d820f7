"""How much memory a call allocates."""

import tracemalloc


def with_peak(function, *arguments):
    """The call's result, and the most bytes that it held at once."""
    tracemalloc.start()
    try:
        return function(*arguments), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
