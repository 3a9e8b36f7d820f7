"""The one place that chooses an implementation.

A family of primitives is a package with a module for each implementation: `cpu` (NumPy), `jit`
(Numba and the thread pool) and `cuda` (CuPy). They define the same functions. Each is imported on
first use, so `import minigrad` loads neither Numba nor CuPy.
"""

import functools
import importlib
import warnings
from types import ModuleType

from minigrad.backends.devices import Array, is_cuda
from minigrad.configuration import config


def kernels(family: str, array: Array) -> ModuleType:
    """The module of the package `family` that should work on `array`."""
    if is_cuda(array):
        return _load(family, "cuda")
    return _load(family, "jit" if cpu_kernels() == "numba" else "cpu")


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
            importlib.import_module(name)
        except ImportError as error:
            if error.name == name:
                return f"{name} is not installed"
            # Usually a NumPy that is newer than Numba allows. Slower is better than broken.
            problem = f"{name} does not import ({error})"
            warnings.warn(f"minigrad cannot use its Numba kernels: {problem}", stacklevel=2)
            return problem
    return None


@functools.cache
def _load(family: str, implementation: str) -> ModuleType:
    return importlib.import_module(f"{family}.{implementation}")
