"""The allocator of `memory`'s pool: first fit in one mapping, and NumPy's own for what is small or too large.

It is compiled code because NumPy frees arrays where no Python may run. The mapping is a row of blocks. Each
has a header of one cache line, with its size and whether it is in use. A search merges free neighbours.
"""

import ctypes
from collections.abc import Sequence

from minigrad.backends import memory
from minigrad.backends.vector import machine
from minigrad.backends.vector.code import Code, Value, scalar_function
from minigrad.backends.vector.program import LINE

# The int64 fields of the state, each function's first argument. The last five are NumPy's allocator.
START, END, LOCK, MEMSET, MEMMOVE, CONTEXT, MALLOC, CALLOC, REALLOC, FREE = range(10)
# The fields of a block's header.
SIZE, USED = range(2)


def start() -> None:
    """Compile the allocator, and start the pool with it."""
    memory.start([machine.load(text) for text in texts()], _state)


def texts() -> list[str]:
    """The LLVM code of malloc, calloc, realloc and free."""
    return [scalar_function(write, write is not _free) for write in (_malloc, _calloc, _realloc, _free)]


def _state(start: int, size: int, default: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    ctypes.c_int64.from_address(start + 8 * SIZE).value = size
    library = [ctypes.cast(f, ctypes.c_void_p).value or 0 for f in (ctypes.memset, ctypes.memmove)]
    return (ctypes.c_int64 * (FREE + 1))(start, start + size, 0, *library, *default)


def _malloc(code: Code, state: Value, size: Value) -> Value:
    data = _take(code, state, size)
    return code.either(data <= 0, lambda: [_default(code, state, MALLOC, size)], [data])[0]


def _calloc(code: Code, state: Value, count: Value, each: Value) -> Value:
    data = _take(code, state, count * each)  # NumPy has checked the product.
    with code.when(data > 0):
        code.call(code.int64(state, MEMSET), data, code.value(0), count * each)
    return code.either(data <= 0, lambda: [_default(code, state, CALLOC, count, each)], [data])[0]


def _realloc(code: Code, state: Value, data: Value, size: Value) -> Value:
    def moved() -> list[Value]:
        new = _default(code, state, MALLOC, size)
        with code.when(new > 0):
            kept = size.at_most(code.int64(data - LINE, SIZE) - LINE)
            code.call(code.int64(state, MEMMOVE), new, data, kept)
            code.atomic_store(data - LINE, USED, 0)
        return [new]

    ours = _is_ours(code, state, data)
    found = code.either(ours, moved, [code.value(0)])
    return code.either(~ours, lambda: [_default(code, state, REALLOC, data, size)], found)[0]


def _free(code: Code, state: Value, data: Value, size: Value) -> None:
    with code.when(ours := _is_ours(code, state, data)):
        code.atomic_store(data - LINE, USED, 0)
    with code.when(~ours):
        code.call(code.int64(state, FREE), code.int64(state, CONTEXT), data, size)


def _take(code: Code, state: Value, size: Value) -> Value:
    """The address of that many bytes, or 0. A thread that finds another searching does not wait."""
    found, place, end = code.stack(1), code.stack(1), code.int64(state, END)
    code.store(found, code.value(0))
    # Arrays that are an odd number of lines apart do not evict one another from the cache.
    needed = ((size + (2 * LINE - 1)) // LINE | 1) * LINE
    fits = (size >= memory.SMALLEST) & (size < end - code.int64(state, START))
    with code.when(fits), code.when(code.try_lock(state, LOCK)):
        code.store(place, code.int64(state, START))
        with code.loop() as leave_if:
            leave_if((block := code.int64(place)) >= end)
            with code.when(code.atomic_load(block, USED) <= 0):
                with code.loop() as stop_if:
                    stop_if((following := block + code.int64(block, SIZE)) >= end)
                    stop_if(code.atomic_load(following, USED) > 0)
                    code.store(block + 8 * SIZE, code.int64(block, SIZE) + code.int64(following, SIZE))
                with code.when((rest := code.int64(block, SIZE) - needed) >= 0):
                    with code.when(rest > 0):
                        code.store(block + needed + 8 * SIZE, rest)
                        code.store(block + needed + 8 * USED, code.value(0))
                    code.store(block + 8 * SIZE, needed)
                    code.store(block + 8 * USED, code.value(1))
                    code.store(found, block + LINE)
            leave_if(code.int64(found) > 0)
            code.store(place, block + code.int64(block, SIZE))
        code.atomic_store(state, LOCK, 0)
    return code.int64(found)


def _is_ours(code: Code, state: Value, data: Value) -> Value:
    return (data >= code.int64(state, START)) & (data < code.int64(state, END))


def _default(code: Code, state: Value, function: int, *arguments: Value) -> Value:
    return code.call(code.int64(state, function), code.int64(state, CONTEXT), *arguments, returns=True)
