"""How every Numba kernel is compiled. None may be called while its module is being imported."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import numba
from numba.core.compiler_lock import global_compiler_lock

from minigrad.backends.interrupts import fork_locks, run_uninterruptibly
from minigrad.backends.kernel_cache import KernelCache

Kernel = Callable[..., Any]

NOTICE = "minigrad is compiling its kernels for this processor. Later runs will load them from a cache."
NOTICE_AFTER = 3  # seconds
_seconds: list[float] = []

fork_locks.append(global_compiler_lock)


def kernel(function: Kernel) -> Kernel:
    """Compile with reordered sums and fused multiply-adds. Full fastmath would break NaN and inf."""
    return _compile(function, {"reassoc", "contract"})


def exact_kernel(function: Kernel) -> Kernel:
    """Compile so that each operation rounds as it does in NumPy."""
    return _compile(function, False)


def _compile(function: Kernel, fastmath: set[str] | bool) -> Kernel:
    # NumPy's error model drops the test for division by zero, which would stop loops vectorising.
    compiled = numba.njit(nogil=True, fastmath=fastmath, error_model="numpy")(function)
    if compiled is function:  # NUMBA_DISABLE_JIT
        return function
    # Raised if neither the package's folder nor the user's cache folder can be written.
    with contextlib.suppress(RuntimeError, OSError):
        compiled._cache = KernelCache(function)
    compiled.compile = functools.partial(_compile_signature, compiled.compile, compiled.stats.cache_misses)
    return compiled


def _compile_signature(compile: Callable[[Any], Kernel], misses: dict[Any, int], signature: Any) -> Kernel:
    """Load a kernel from the cache or compile it, at its first call with these types."""
    if global_compiler_lock.is_locked():  # By this thread, which is compiling a caller of the kernel.
        return compile(signature)
    started, before = time.perf_counter(), sum(misses.values())
    compiled = run_uninterruptibly(lambda: compile(signature))
    if sum(misses.values()) > before:
        count_compiling(time.perf_counter() - started)
    return compiled


def count_compiling(seconds: float) -> None:
    """Add to the time spent compiling, and log NOTICE once when that passes NOTICE_AFTER."""
    if sum(_seconds) <= NOTICE_AFTER < sum(_seconds) + seconds:
        logging.getLogger("minigrad").warning(NOTICE)
    _seconds.append(seconds)
