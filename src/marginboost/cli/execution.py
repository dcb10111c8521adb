"""The execution context of a command: its thread count and its Dask cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa

from marginboost.cli.options import ExecutionOptions
from marginboost.sources.batches import Source
from marginboost.utils.errors import InputError
from marginboost.utils.parallel import resolve_n_threads

_CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def execution_context(options: ExecutionOptions) -> Iterator[Callable[[Source], Source]]:
    """Yield a function that distributes a source to the cluster, if `options` names one."""
    pa.set_cpu_count(resolve_n_threads(options.jobs))
    if options.scheduler is None:
        yield lambda source: source
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A cluster needs Dask: install marginboost with its dask extra.") from None
    from marginboost.sources.dask.cluster_source import ClusterSource

    address = options.scheduler
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address!r}: {error}") from None
    with client:
        if not client.nthreads():
            raise InputError(f"The Dask scheduler at {address!r} has no workers.")
        yield partial(ClusterSource.from_source, client)
