"""`Struct` arguments, and `parallel_for` over them."""

import pickle
import threading
import time
from contextlib import closing

import numpy as np
import pytest

import marginboost as mb
from marginboost.jit.decorators import kernel, subroutine
from marginboost.jit.struct import Struct
from marginboost.jit.thread_pool import ThreadPool, parallel_for


class Pair(Struct):
    values: np.ndarray
    scale: float
    is_on: bool = True


class Pairs(Struct):
    pairs: tuple[Pair, ...]
    task_slots: np.ndarray


@subroutine
def add_scale(chunk_index, pairs, multiplier):
    pair = pairs.pairs[chunk_index]
    for row in range(len(pair.values) - 1, -1, -2):
        pair.values[row, -1] += pair.scale * multiplier * pair.is_on


@kernel
def add_scales(pairs, multiplier, n_repeats):
    for _ in range(n_repeats):
        parallel_for(pairs.task_slots, len(pairs.pairs), add_scale, (pairs, multiplier))


def test_kernel_reads_reassigned_struct_fields():
    pair = Pair(np.zeros((3, 2)), 1)
    pairs = Pairs((pair, Pair(np.zeros((1, 1)), 5.0, is_on=False)), ThreadPool(2).task_slots)
    add_scales(pairs, 2, 1)
    assert pair.values.tolist() == [[0, 2], [0, 0], [0, 2]]
    pair.values, pair.scale = np.zeros((2, 3)), 0.25
    unpickled_pairs = pickle.loads(pickle.dumps(pairs))
    add_scales(pairs, 2, 1)
    add_scales(unpickled_pairs, 4, 1)
    assert pair.values.tolist() == [[0, 0, 0], [0, 0, 0.5]]
    assert [item.values.sum() for item in unpickled_pairs.pairs] == [1, 0]


@pytest.mark.parametrize(
    "values", [np.zeros((2, 2), np.float32), np.zeros(2), np.zeros((2, 4))[:, ::2]]
)
def test_struct_rejects_array_of_other_dtype_ndim_or_layout(values):
    pair = Pair(np.ones((2, 2)), 1.0)
    with pytest.raises(TypeError, match=r"Pair\.values"):
        pair.values = values
    add_scales(Pairs((pair,), ThreadPool(1).task_slots), 1, 1)
    assert pair.values.sum() == 5


@pytest.mark.parametrize("n_started", [1, 2, 5])
def test_parallel_for_runs_each_chunk_once_with_idle_workers(n_started):
    with closing(ThreadPool(5)) as thread_pool:
        thread_pool.start(n_started)
        pairs = Pairs(
            tuple(Pair(np.zeros((999, 1)), scale) for scale in range(5)), thread_pool.task_slots
        )
        for delay in (0, 0.02):  # After 0.02 s, the idle workers are sleeping.
            time.sleep(delay)
            add_scales(pairs, 1, 5000)
    assert [pair.values.sum() for pair in pairs.pairs] == [5e6 * scale for scale in range(5)]


def test_closed_pool_joins_its_workers():
    initial_threads = set(threading.enumerate())
    with closing(ThreadPool(3)) as thread_pool:
        thread_pool.start(3)
        workers = set(threading.enumerate()) - initial_threads
    assert len(workers) == 2
    assert not any(worker.is_alive() for worker in workers)


def test_fit_does_not_leak_threads():
    X = np.random.default_rng(0).normal(size=(40_000, 8))
    initial_threads = set(threading.enumerate())
    mb.AdaBoostClassifier(n_estimators=3, max_depth=5, n_jobs=4).fit(X, X[:, 0] > X[:, 1])
    assert set(threading.enumerate()) <= initial_threads
