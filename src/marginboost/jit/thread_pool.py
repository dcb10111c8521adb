"""A spin-waiting thread pool for tasks that last microseconds, such as one level of one tree.

A kernel distributes the chunks of a task with `parallel_for`, and no thread takes the GIL. Each
worker polls its own slot::

    task_slots[worker]   | state | function | arguments | post count |

The caller posts one chunk to each slot, runs chunk 0, and then reclaims every chunk that no worker
has claimed. So a worker that is sleeping or descheduled causes no delay.
"""

import ctypes
import sys
from collections.abc import Callable
from threading import Event, Thread
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from marginboost.jit import linking
from marginboost.jit.decorators import IS_JIT_ENABLED, kernel, subroutine
from marginboost.jit.intrinsics import (
    atomic_load,
    atomic_store,
    call_address,
    compare_exchange,
    define_intrinsic,
)
from marginboost.utils.arrays import Ints, allocate_aligned_zeros

_STATE, _FUNCTION, _ARGUMENTS, _POST_COUNT = range(4)
_IDLE, _POSTED, _CLAIMED, _CLOSED = range(4)
_SLOT_WORDS = 16  # Two cache lines, so that workers have no false sharing.
_READS_BETWEEN_YIELDS = 20_000  # A few microseconds.
_YIELDS_BEFORE_SLEEP = 100
_MIN_BACKOFF_SECONDS = 1e-4
_MAX_BACKOFF_SECONDS = 4e-3
_WORD = ir.IntType(64)


class ThreadPool:
    """Worker threads that poll `task_slots` until the pool is closed. The caller is worker 0.

    Attributes
    ----------
    task_slots : ndarray of shape (size, _SLOT_WORDS)
        The first argument of `parallel_for`. Slot 0 holds the address of the system's yield call.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.task_slots = allocate_aligned_zeros((size, _SLOT_WORDS), np.int64)
        self.task_slots[0, _FUNCTION] = _get_yield_address()
        self._threads: list[Thread] = []
        self._closed = Event()

    def start(self, count: int) -> None:
        """Start workers until `count` threads are running, including the caller."""
        while IS_JIT_ENABLED and (worker := len(self._threads) + 1) < min(count, self.size):
            # Load the kernel here: on a worker, it could hold Numba's lock across a fork.
            _run_worker(self.task_slots, 0, 0)
            thread = Thread(target=self._poll_with_backoff, args=(worker,), daemon=True)
            thread.start()
            self._threads.append(thread)

    def close(self) -> None:
        """Stop the workers and join them."""
        self._closed.set()
        # A spinning worker sees this immediately.
        self.task_slots[1:, _STATE] = _CLOSED
        while self._threads:
            self._threads.pop().join()

    def _poll_with_backoff(self, worker: int) -> None:
        """Run a worker until the pool closes, sleeping with exponential backoff when idle."""
        backoff = 0.0
        last_post_count = -1
        while not self._closed.wait(backoff):
            if self.task_slots[worker, _POST_COUNT] == last_post_count:
                backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
            else:
                last_post_count = _run_worker(self.task_slots, worker, _YIELDS_BEFORE_SLEEP)
                backoff = _MIN_BACKOFF_SECONDS


def _get_yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)


def _run_serially(task_slots: Ints, count: int, task: Callable[..., None], arguments: Any) -> None:
    for chunk_index in range(count):
        task(chunk_index, *arguments)


@define_intrinsic(_run_serially)
def parallel_for(_: Any, task_slots: Any, count: Any, task: Any, arguments: Any) -> Any:
    """Call the subroutine `task(chunk_index, *arguments)` for `count` chunks, and wait for all."""
    arguments = types.Tuple([types.unliteral(argument) for argument in arguments])
    compiled_task = linking.compile_subroutine(task.typing_key, (types.int64, *arguments))
    dispatcher_types = task_slots, types.int64, types.int64, types.int64
    dispatcher = linking.compile_subroutine(_dispatch_tasks, dispatcher_types)

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Other threads read the arguments from the caller's stack.
        arguments_pointer = cgutils.alloca_once_value(builder, args[3])
        name = builder.module.get_unique_name("task_entry")
        entry = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [_WORD, _WORD]), name)
        entry.linkage = "internal"
        entry_builder = ir.IRBuilder(entry.append_basic_block())
        chunk_index, address = entry.args
        argument_tuple = entry_builder.load(entry_builder.inttoptr(address, arguments_pointer.type))
        values = cgutils.unpack_tuple(entry_builder, argument_tuple)
        linking.emit_call(context, entry_builder, compiled_task, [chunk_index, *values])
        entry_builder.ret_void()
        addresses = [builder.ptrtoint(pointer, _WORD) for pointer in (entry, arguments_pointer)]
        return linking.emit_call(context, builder, dispatcher, [args[0], args[1], *addresses])

    return types.void(task_slots, types.int64, task, arguments), emit_code


@subroutine(optimize="size")
def _dispatch_tasks(task_slots: Ints, count: int, function: int, arguments: int) -> None:
    """Post a chunk to each worker, run chunk 0 and any unclaimed ones, and await the rest."""
    for worker in range(1, count):
        slot = task_slots[worker]
        slot[_FUNCTION] = function
        slot[_ARGUMENTS] = arguments
        slot[_POST_COUNT] += 1
        atomic_store(slot, _STATE, _POSTED)
    call_address(function, 0, arguments)
    for worker in range(1, count):
        if compare_exchange(task_slots[worker], _STATE, _POSTED, _IDLE):
            call_address(function, worker, arguments)
    for worker in range(1, count):
        while not _wait_for_state(task_slots, worker, _IDLE, 1):
            pass


@subroutine(inline=True)
def _wait_for_state(task_slots: Ints, worker: int, state: int, n_yields: int) -> bool:
    """Spin until the slot is in `state`. Return False after `n_yields` yields, or if closed."""
    slot = task_slots[worker]
    for _ in range(n_yields):
        for _ in range(_READS_BETWEEN_YIELDS):
            current_state = atomic_load(slot, _STATE)
            if current_state == state:
                return True
            if current_state == _CLOSED:
                return False
        call_address(task_slots[0, _FUNCTION], 0, 0)
    return False


@kernel
def _run_worker(task_slots: Ints, worker: int, n_yields: int) -> int:
    """Run posted chunks until none arrives within `n_yields` yields. Return the post count."""
    slot = task_slots[worker]
    while _wait_for_state(task_slots, worker, _POSTED, n_yields):
        if compare_exchange(slot, _STATE, _POSTED, _CLAIMED):
            call_address(slot[_FUNCTION], worker, slot[_ARGUMENTS])
            atomic_store(slot, _STATE, _IDLE)
    return int(slot[_POST_COUNT])
