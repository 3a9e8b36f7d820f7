"""The one place that chooses an implementation."""

import functools
import warnings
from typing import Generic, TypeVar, cast

from minigrad.backends.devices import Array, is_cuda
from minigrad.backends.settings import config
from minigrad.backends.shelter import imported

K = TypeVar("K")


class Family(Generic[K]):
    """A package's kernels, in three modules that each follow the Protocol `K`. Call it on an array for one.

    The modules are `cpu` (NumPy), `jit` (Numba and the thread pool) and `cuda` (CuPy). Each is imported on
    first use, so `import minigrad` loads neither Numba nor CuPy. Beside the Protocol, a line under
    `TYPE_CHECKING` assigns all three to it, which is how mypy holds them to it.
    """

    def __init__(self, package: str) -> None:
        self._load = functools.cache(lambda name: imported(f"{package}.{name}"))

    def __call__(self, array: Array) -> K:
        return cast(K, self._load("cuda" if is_cuda(array) else "jit" if cpu_kernels() == "numba" else "cpu"))


def cpu_kernels() -> str:
    """`config.cpu_kernels`, with "auto" settled."""
    choice = config.cpu_kernels
    if choice == "numpy":
        return choice
    problem = _numba_problem()
    if problem and choice == "numba":
        raise ImportError(
            f"cpu_kernels is 'numba', but {problem}. Run `pip install numba threadpoolctl`, "
            "or set cpu_kernels to 'numpy'."
        )
    return "numpy" if problem else "numba"


@functools.cache
def _numba_problem() -> str | None:
    for name in ("threadpoolctl", "numba"):
        try:
            imported(name)
        except ImportError as error:
            if error.name == name:
                return f"{name} is not installed"
            # Usually a NumPy that is newer than Numba allows. Slower is better than broken.
            problem = f"{name} does not import ({error})"
            warnings.warn(f"minigrad cannot use its Numba kernels: {problem}", stacklevel=2)
            return problem
    return None
