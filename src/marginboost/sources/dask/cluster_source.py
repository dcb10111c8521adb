"""Sources backed by Dask. On a cluster, tasks run on the workers that store the rows."""

import copy
import pickle
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import batched, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dask
import numpy as np
from dask import delayed
from dask.sizeof import sizeof
from distributed import default_client

from marginboost.sources.batches import (
    ROLE_PARAMETERS,
    ActorFactory,
    Batch,
    Merge,
    Source,
    SourceMetadata,
    Task,
    is_dask,
    make_batch,
    require_length,
)
from marginboost.sources.columns import as_numbers_or_digests, read_column
from marginboost.sources.dask.actors import Actors
from marginboost.sources.table import as_table, take_rows
from marginboost.utils.arrays import Array, compute_offsets
from marginboost.utils.errors import InputError

_MERGE_FAN_IN = 4
_TASKS_PER_THREAD = 4  # Submitted in advance, so that no worker waits for the client.
_CHECKSUM_SAMPLE_SIZE = 1024
_SHUFFLE = re.compile("shuffle|hash.?join|p2p")


def open_collections(X: Any, y: Any, weight: Any, by: Any, offset: Any) -> Source:
    """Return a source for a Dask array or frame. Without a cluster, it is read sequentially."""
    inputs = X, y, weight, by, offset
    partitions = _make_delayed_batches(*inputs)
    metadata = SourceMetadata(has_segments=by is not None, has_offsets=offset is not None)
    # Run a shuffle only once: it is slow, and its row order is not deterministic.
    has_shuffle = any(_find_shuffles(value) for value in inputs if is_dask(value))
    try:
        client = default_client()
    except ValueError:
        if has_shuffle:
            return Source(_SpillingReader(partitions), metadata)
        return Source(partial(_recompute_batches, partitions, _Checksums()), metadata)
    if has_shuffle:
        partitions = client.persist(partitions, optimize_graph=False)
    return ClusterSource(client, partitions, metadata)


class ClusterSource(Source):
    """A source whose partitions are Dask tasks that each yield a batch or a batch loader.

    Tasks are pure, so Dask can recompute those of a lost worker with the same result.
    """

    def __init__(self, client: Any, partitions: Sequence[Any], metadata: SourceMetadata) -> None:
        super().__init__(lambda: self.map_batches(lambda batch, _: batch, 1), metadata)
        self.client = client
        self.partitions = partitions
        self._checksums = _Checksums()

    @classmethod
    def from_source(cls, client: Any, source: Source) -> ClusterSource:
        """Distribute a file source over a cluster. If it has loaders, workers read the file."""
        if source.loaders:
            partitions = [delayed(_Opaque(loader), traverse=False) for loader in source.loaders]
        else:
            futures = [client.scatter([batch], hash=False)[0] for batch in source.read_batches()]
            partitions = [delayed(_load_batch)(future) for future in futures]
        return cls(client, partitions, source.metadata)

    def transform_batches(self, transform: Callable[[Batch], Batch]) -> ClusterSource:
        node = delayed(_Opaque(transform), traverse=False)
        partitions = [delayed(_transform_batch)(node, partition) for partition in self.partitions]
        source = ClusterSource(self.client, partitions, self.metadata)
        source.has_reported_unseen = self.has_reported_unseen
        return source

    def start_actors(self, build: ActorFactory) -> Actors:
        """Keep `build(read_batches, batch_indices, n_threads)` on each worker, for its batches."""
        batches = self.client.compute(list(map(delayed(_load_batch), self.partitions)))
        checksums = self.client.gather(self.client.map(_compute_checksum, batches))
        self._checksums.verify(dict(enumerate(checksums)))
        return Actors(self.client, batches, _ActorBuilder(build))

    def map_batches[Result](self, task: Task[Result], n_threads: int) -> Iterator[Result]:
        tasks = self._make_tasks(task)
        pending = deque[Any]()
        window = _TASKS_PER_THREAD * max(sum(self.client.nthreads().values()), 1)
        for start in range(0, len(tasks), window):
            pending.extend(self.client.compute(tasks[start : start + window], optimize_graph=False))
            while len(pending) > window:
                yield self._record_checksums(*pending.popleft().result())
        yield from (self._record_checksums(*pair) for pair in self.client.gather(list(pending)))

    def reduce_batches[Result](
        self, task: Task[Result], merge: Merge[Result], n_threads: int
    ) -> Result:
        tasks = self._make_tasks(task)
        while len(tasks) > 1:
            groups = batched(tasks, _MERGE_FAN_IN, strict=False)
            tasks = [delayed(_merge_results)(merge, *group) for group in groups]
        result: Result
        result, checksums = self.client.compute(tasks[0], optimize_graph=False).result()
        return copy.deepcopy(self._record_checksums(result, checksums))

    def _make_tasks(self, task: Task[Any]) -> list[Any]:
        # A separate graph node is serialized once, instead of once per partition.
        verified_task = partial(_run_verified, task, copy.deepcopy(self._checksums))
        node = delayed(_Opaque(verified_task), traverse=False)
        return [delayed(_run_task)(node, partition) for partition in self.partitions]

    def _record_checksums[Result](self, result: Result, checksums: dict[int, int]) -> Result:
        self._checksums.verify_and_store(checksums)
        return result


def map_rows(task: Task[Array], X: Any, example: Array) -> Any:
    """Apply `task` lazily to each partition of `X`. `example` gives the dtype and row shape."""
    import dask.array as da

    node = delayed(_Opaque(task), traverse=False)
    # Without optimization, the partitions stay aligned with those of `X` and its labels.
    blocks, row_counts = _get_partitions(X, optimize=False)
    batches = (delayed(_make_sized_batch)((block, None, None, None, None)) for block in blocks)
    arrays = [
        da.from_delayed(delayed(_run_task)(node, batch), (size, *example.shape[1:]), example.dtype)
        for batch, size in zip(batches, row_counts, strict=True)
    ]
    return da.concatenate(arrays)


class _Checksums:
    """The checksum of each batch on its first read. Inconsistent passes cannot be combined."""

    def __init__(self) -> None:
        self._expected: dict[int, int] = {}

    def verify_and_store(self, checksums: dict[int, int]) -> None:
        self.verify(checksums)
        self._expected |= checksums

    def verify(self, checksums: dict[int, int]) -> None:
        """Raise `InputError` if a partition's checksum differs from the recorded one."""
        for index, checksum in checksums.items():
            if self._expected.get(index, checksum) != checksum:
                raise InputError(
                    f"Partition {index + 1} changed between two passes over the data. Persist a "
                    "Dask collection that is random, or whose files are being rewritten."
                )


def _recompute_batches(partitions: Sequence[Any], checksums: _Checksums) -> Iterator[Batch]:
    for partition in partitions:
        batch = partition.compute()
        checksums.verify_and_store({batch.index: _compute_checksum(batch)})
        yield batch


class _SpillingReader:
    """A batch reader that computes all partitions once, into a temporary directory that it owns."""

    def __init__(self, partitions: Sequence[Any]) -> None:
        self._directory = TemporaryDirectory(prefix="marginboost-")
        self._paths = [Path(self._directory.name, str(index)) for index in range(len(partitions))]
        writes = map(delayed(_write_batch), partitions, self._paths, strict=True)
        dask.compute(*writes, optimize_graph=False)

    def __call__(self) -> Iterator[Batch]:
        return (pickle.loads(path.read_bytes()) for path in self._paths)


class _Opaque:
    """A wrapper that stops Dask from traversing and hashing a function's contents."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function


class _ActorBuilder(_Opaque):
    def __call__(self, batches: list[Batch], indices: list[int], n_threads: int) -> Any:
        return self.function(lambda: batches, indices, n_threads)


def _write_batch(batch: Batch, path: Path) -> None:
    path.write_bytes(pickle.dumps(batch))


def _load_batch(partition: Any) -> Batch:
    batch: Batch = partition.function() if isinstance(partition, _Opaque) else partition
    return batch


def _transform_batch(transform: _Opaque, partition: Any) -> Batch:
    batch: Batch = transform.function(_load_batch(partition))
    return batch


def _run_task(task: _Opaque, partition: Any) -> Any:
    return task.function(_load_batch(partition), 1)


def _run_verified[Result](
    task: Task[Result], expected: _Checksums, batch: Batch, n_threads: int
) -> tuple[Result, dict[int, int]]:
    checksums = {batch.index: _compute_checksum(batch)}
    expected.verify(checksums)
    return task(batch, n_threads), checksums


def _merge_results[Result](
    merge: Merge[Result], *pairs: tuple[Result, dict[int, int]]
) -> tuple[Result, dict[int, int]]:
    first_result, *other_results = (result for result, _ in pairs)
    checksums = {index: checksum for _, group in pairs for index, checksum in group.items()}
    # `merge` mutates its first argument, which Dask may need again after losing a worker.
    return reduce(merge, other_results, copy.deepcopy(first_result)), checksums


def _compute_checksum(batch: Batch) -> int:
    """Return a checksum that depends on every cell and on the row order."""
    table = as_table(batch.X)
    arrays = [table.data.data if table.is_sparse else table.data] if table.is_matrix else []
    for index in range(0 if table.is_matrix else table.n_columns):
        with suppress(InputError, TypeError):  # No model reads a column of lists.
            arrays.append(as_numbers_or_digests(table.get_column(index)))
    for column in (batch.y, batch.weight, batch.segment, batch.offset):
        if np.ndim(column) == 1:
            arrays.append(as_numbers_or_digests(read_column(column, "A column")))
    checksum = table.n_rows
    for array in arrays:
        # The sum runs at memory bandwidth, and a strided sample captures the order.
        bits = np.ravel(array, order="K").view(f"u{min(array.itemsize, 8)}")
        sample = bits[:: len(bits) // _CHECKSUM_SAMPLE_SIZE + 1]
        checksum = zlib.crc32(bits.sum(dtype=np.uint64).tobytes() + sample.tobytes(), checksum)
    return checksum


def _make_delayed_batches(*inputs: Any) -> list[Any]:
    """Return a delayed batch per partition, with aligned rows. `inputs` is `X` and its roles."""
    collections = [value for value in inputs if is_dask(value)]
    if len(collections) > 1 and _has_common_origin(collections):
        return _make_joint_batches(inputs)
    # If optimized separately, collections can be partitioned differently or each run a shuffle.
    blocks, row_counts = _get_partitions(inputs[0], optimize=len(collections) == 1)
    role_inputs = zip(inputs[1:], ROLE_PARAMETERS, strict=True)
    columns = [_align_partitions(inputs[0], value, row_counts, name) for value, name in role_inputs]
    rows = enumerate(zip(blocks, *columns, strict=True))
    return [delayed(_make_sized_batch)(values, index) for index, values in rows]


def _get_partitions(collection: Any, optimize: bool) -> tuple[list[Any], Sequence[float]]:
    """Return the partitions of `collection` and their row counts, with NaN for unknown counts."""
    if _is_array(collection):
        rechunked = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        return list(rechunked.to_delayed(optimize_graph=False).ravel()), rechunked.chunks[0]
    blocks = collection.to_delayed(optimize_graph=optimize)
    return blocks, [np.nan] * len(blocks)


def _make_sized_batch(inputs: Sequence[Any], index: int = 0) -> Batch:
    """Call `make_batch` and register its size with Dask, which would assume no transfer cost."""
    sizeof.register(Batch, lambda batch: sizeof(batch.X))
    X, y, weight, by, offset = inputs
    return make_batch(X, y, weight, by, offset, index)


def _find_shuffles(collection: Any) -> set[str]:
    """Return the shuffles that recomputing `collection` repeats, which may reorder its rows."""
    names = (key[0] if isinstance(key, tuple) else key for key in collection.__dask_graph__())
    return set(filter(_SHUFFLE.search, set(map(str, names))))


def _is_array(collection: Any) -> bool:
    return hasattr(type(collection), "chunks")


def _has_common_origin(collections: Sequence[Any]) -> bool:
    """Return whether all are frames with the same root expressions and partition count."""
    if any(map(_is_array, collections)):
        return False
    origins = set()
    for frame in collections:
        roots = {step._name for step in frame.expr.walk() if not step.dependencies()}
        origins.add((frame.npartitions, *sorted(roots)))
    return len(origins) == 1


def _make_joint_batches(inputs: Sequence[Any]) -> list[Any]:
    """Return delayed batches from frames with a common origin, optimized as one graph."""
    import dask.dataframe as dd

    for value, name in zip(inputs, ("X", *ROLE_PARAMETERS), strict=True):
        if not (is_dask(value) or value is None or np.isscalar(value)):
            raise _make_not_dask_error(name)
    options = {"align_dataframes": False, "enforce_metadata": False, "transform_divisions": False}
    blocks = dd.map_partitions(_as_tuple, *inputs, meta=(None, object), **options).to_delayed()
    return [delayed(_make_sized_batch)(block, index) for index, block in enumerate(blocks)]


def _as_tuple(*inputs: Any) -> tuple[Any, ...]:
    return inputs


def _make_not_dask_error(name: str) -> InputError:
    return InputError(f"{name} must be a Dask collection or a column name, because X uses Dask.")


def _align_partitions(X: Any, value: Any, row_counts: Sequence[float], name: str) -> list[Any]:
    """Split `value` into one part per partition of `X`, rejecting detectable misalignment."""
    if value is None or np.isscalar(value):
        return [value] * len(row_counts)
    has_row_counts = not np.isnan(row_counts).any()
    if not is_dask(value):
        if not has_row_counts:
            raise _make_not_dask_error(name)
        bounds = compute_offsets(row_counts).tolist()
        require_length(len(value), bounds[-1], name)
        return [take_rows(value, slice(*span)) for span in pairwise(bounds)]
    # Converting a frame to an array optimizes its graph immediately and irreversibly.
    has_array = _is_array(X) or _is_array(value)
    if has_array and (shuffles := _find_shuffles(value)) and not shuffles & _find_shuffles(X):
        raise InputError(
            f"X and {name} each repeat a Dask shuffle, so their rows may be misaligned. Pass the "
            "frame and the column's name, or persist the frame before making arrays of it."
        )
    if has_row_counts and _is_array(value) and not np.isnan(value.shape[0]):
        require_length(value.shape[0], int(sum(row_counts)), name)
        value = value.rechunk({0: tuple(row_counts)})
    blocks = _get_partitions(value, optimize=False)[0]
    if len(blocks) != len(row_counts):
        raise InputError(f"{name} has {len(blocks)} partitions, but X has {len(row_counts)}.")
    return blocks
