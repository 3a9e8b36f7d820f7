"""The loops in which the pool's threads share a program's tasks, without the GIL.

A caller pins its *job* to the pool's *board*. Helpers that are watching the board take a seat at it, and all
claim tasks from a counter. A caller that finds the board in use works alone.
"""

import ctypes
import functools
import sys
from collections.abc import Callable

from minigrad.backends.threads import Board
from minigrad.backends.vector import machine
from minigrad.backends.vector.code import Code, Unit, Value

# An address in a program is a slot, in its top byte, and an offset from the base that the job gives it.
SLOT = 1 << 56
SLOTS = 12
ABSOLUTE, PRIVATE, SHARED, ALARM, FIRST_ARRAY = range(5)
# The words of a job. The slots' bases come last.
CLAIMED, FINISHED, SEATED, ALARMED, SEATS, TASKS, TASK_COUNT, PRIVATE_SIZE, YIELD, BASES = range(10)
# How often a helper looks at an empty board before it goes to sleep: for about two milliseconds.
LOOKS = 1 << 21
# A thread that waits offers its core to other processes after this many looks.
_YIELD_EVERY = 1 << 14

if sys.platform == "win32":
    YIELD_ADDRESS = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
else:
    YIELD_ADDRESS = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


def write_run(code: Code) -> None:
    board, job = code.arguments
    pinned = code.try_lock(board, Board.TAKEN)
    with code.when(pinned):
        code.atomic_store(board, Board.JOB, job)
    _work(code, job, code.value(0))
    with code.when(pinned):
        code.atomic_store(board, Board.JOB, 0)
        _wait(code, code.word(job, YIELD), lambda: code.atomic_load(board, Board.INSIDE) <= 0)
        code.atomic_store(board, Board.TAKEN, 0)


def write_watch(code: Code) -> None:
    board, recalls = code.arguments
    looks, give_way = code.stack(1), code.word(board, Board.YIELD)
    code.store(looks, code.value(0))
    code.atomic_add(board, Board.WATCHING, 1)
    with code.forever() as leave_if:
        leave_if((code.word(looks) >= LOOKS) | (code.atomic_load(board, Board.RECALLS) > recalls))
        _count_look(code, looks, give_way)
        with code.when(code.atomic_load(board, Board.JOB) > 0):
            # The caller waits for those inside, so a job that is still there now stays alive.
            code.atomic_add(board, Board.INSIDE, 1)
            job = code.atomic_load(board, Board.JOB)
            with code.when(job > 0):
                seat = code.atomic_add(job, SEATED, 1) + 1
                with code.when(seat < code.word(job, SEATS)):
                    _work(code, job, seat)
                code.atomic_store(board, Board.JOB, 0)  # No task or no seat is left.
            code.atomic_add(board, Board.INSIDE, -1)
            code.store(looks, code.value(0))
    code.atomic_add(board, Board.WATCHING, -1)


def _work(code: Code, job: Value, seat: Value) -> None:
    """A task is three words: how many tasks must have finished first, and where its calls start and end.

    A call is its kernel's address, its own length, and the words that the kernel reads.
    """
    bases, call = code.stack(SLOTS), code.stack(1)
    for slot in range(SLOTS):
        own = seat * code.word(job, PRIVATE_SIZE) if slot == PRIVATE else 0
        code.store(bases + 8 * slot, code.word(job, BASES + slot) - slot * SLOT + own)
    with code.forever() as leave_if:
        index = code.atomic_add(job, CLAIMED, 1)
        leave_if(index >= code.word(job, TASK_COUNT))
        needs, first, end = (code.word(code.word(job, TASKS), index * 3 + i) for i in range(3))
        _wait(code, code.word(job, YIELD), lambda: code.atomic_load(job, FINISHED) >= needs)
        code.store(call, first)
        with code.forever() as done_if:
            done_if((here := code.word(call)) >= end)
            code.call(code.word(here), here + 16, bases)
            code.store(call, here + code.word(here, 1))
        code.atomic_add(job, FINISHED, 1)


def _wait(code: Code, give_way: Value, ready: Callable[[], Value]) -> None:
    looks = code.stack(1)
    code.store(looks, code.value(0))
    with code.forever() as leave_if:
        leave_if(ready())
        _count_look(code, looks, give_way)


def _count_look(code: Code, looks: Value, give_way: Value) -> None:
    code.store(looks, count := code.word(looks) + 1)
    with code.when(count % _YIELD_EVERY <= 0):
        code.call(give_way)


@functools.cache
def loaded(write: Callable[[Code], None]) -> Callable[[int, int], None]:
    write(code := Code(Unit(4, 1, 1)))
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(machine.load(code.text()))


def watch(board: Board, recalls: int) -> None:
    board.words[Board.YIELD] = YIELD_ADDRESS
    loaded(write_watch)(board.address, recalls)
