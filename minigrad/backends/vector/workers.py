"""The loops in which the pool's threads share a program's tasks, without the GIL.

A caller posts its *job* to the pool's job queue. Each spinning worker takes a worker index, and all claim
tasks from a counter. A caller that finds the queue in use works alone.
"""

import ctypes
import functools
import sys
from collections.abc import Callable

from minigrad.backends.threads import JobQueue
from minigrad.backends.vector import machine
from minigrad.backends.vector.code import Code, Value, scalar_function

# An address in a program is a slot, in its top byte, and an offset from the base that the job gives it.
SLOT = 1 << 56
SLOTS = 12
ABSOLUTE, PRIVATE, SHARED, FAILURE_FLAG, FIRST_ARRAY = range(5)
# The int64 fields of a job. The slots' bases come last.
CLAIMED, FINISHED, JOINED, FAILED, WORKER_COUNT, TASKS, TASK_COUNT, PRIVATE_SIZE, YIELD, BASES = range(10)
# How often a worker polls an empty queue before it sleeps. That takes about two milliseconds.
POLLS = 1 << 21
# A thread that waits offers its core to other processes after this many polls.
_YIELD_EVERY = 1 << 14

if sys.platform == "win32":
    YIELD_ADDRESS = ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
else:
    YIELD_ADDRESS = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


def write_run(code: Code, queue: Value, job: Value) -> None:
    """The caller's side: post the job, work on it, and wait until all workers have left it."""
    posted = code.try_lock(queue, JobQueue.LOCKED)
    with code.when(posted):
        code.atomic_store(queue, JobQueue.JOB, job)
    _work(code, job, code.value(0))
    with code.when(posted):
        code.atomic_store(queue, JobQueue.JOB, 0)
        _wait(code, code.int64(job, YIELD), lambda: code.atomic_load(queue, JobQueue.ACTIVE) <= 0)
        code.atomic_store(queue, JobQueue.LOCKED, 0)


def write_spin(code: Code, queue: Value, python_calls: Value) -> None:
    """A worker's side: join each job that is posted, until none comes or Python has work for it."""
    polls, yield_cpu = code.stack(1), code.int64(queue, JobQueue.YIELD)
    code.store(polls, code.value(0))
    code.atomic_add(queue, JobQueue.SPINNING, 1)
    with code.loop() as leave_if:
        leave_if(code.int64(polls) >= POLLS)
        leave_if(code.atomic_load(queue, JobQueue.PYTHON_CALLS) > python_calls)
        _count_poll(code, polls, yield_cpu)
        with code.when(code.atomic_load(queue, JobQueue.JOB) > 0):
            # The caller waits for active workers, so a job that is still posted now stays alive.
            code.atomic_add(queue, JobQueue.ACTIVE, 1)
            job = code.atomic_load(queue, JobQueue.JOB)
            with code.when(job > 0):
                worker = code.atomic_add(job, JOINED, 1) + 1
                with code.when(worker < code.int64(job, WORKER_COUNT)):
                    _work(code, job, worker)
                code.atomic_store(queue, JobQueue.JOB, 0)  # It has no task left, or enough workers.
            code.atomic_add(queue, JobQueue.ACTIVE, -1)
            code.store(polls, code.value(0))
    code.atomic_add(queue, JobQueue.SPINNING, -1)


def _work(code: Code, job: Value, worker: Value) -> None:
    """Claim and run tasks until none is left.

    A task is three int64: how many tasks must have finished first, and where its calls start and end. A call
    is its kernel's address, its own length, and the kernel's arguments.
    """
    bases, call = code.stack(SLOTS), code.stack(1)
    for slot in range(SLOTS):
        own = worker * code.int64(job, PRIVATE_SIZE) if slot == PRIVATE else 0
        code.store(bases + 8 * slot, code.int64(job, BASES + slot) - slot * SLOT + own)
    with code.loop() as leave_if:
        index = code.atomic_add(job, CLAIMED, 1)
        leave_if(index >= code.int64(job, TASK_COUNT))
        needs, first, end = (code.int64(code.int64(job, TASKS), index * 3 + i) for i in range(3))
        _wait(code, code.int64(job, YIELD), lambda: code.atomic_load(job, FINISHED) >= needs)
        code.store(call, first)
        with code.loop() as done_if:
            done_if((here := code.int64(call)) >= end)
            code.call(code.int64(here), here + 16, bases)
            code.store(call, here + code.int64(here, 1))
        code.atomic_add(job, FINISHED, 1)


def _wait(code: Code, yield_cpu: Value, ready: Callable[[], Value]) -> None:
    polls = code.stack(1)
    code.store(polls, code.value(0))
    with code.loop() as leave_if:
        leave_if(ready())
        _count_poll(code, polls, yield_cpu)


def _count_poll(code: Code, polls: Value, yield_cpu: Value) -> None:
    code.store(polls, count := code.int64(polls) + 1)
    with code.when(count % _YIELD_EVERY <= 0):
        code.call(yield_cpu)


@functools.cache
def loaded(write: Callable[..., None]) -> Callable[[int, int], None]:
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(machine.load(scalar_function(write)))


def spin(queue: JobQueue, python_calls: int) -> None:
    queue.fields[JobQueue.YIELD] = YIELD_ADDRESS
    loaded(write_spin)(queue.address, python_calls)
