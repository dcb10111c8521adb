"""Stateful objects that persist on Dask workers between calls."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

_POLL_SECONDS = 2


class WorkerLostError(ConnectionError):
    """A worker was lost together with state that cannot be recomputed."""


class _Actor:
    def __init__(self, build: Callable[..., Any], *args: Any) -> None:
        self.instance = build(*args)

    def call(self, method: str, args: tuple[Any, ...]) -> Any:
        return getattr(self.instance, method)(*args)


class Actors:
    """One actor on each worker that stores any of `futures`, built from that worker's futures."""

    def __init__(self, client: Any, futures: Sequence[Any], build: Callable[..., Any]) -> None:
        from distributed import wait

        wait(futures)
        client.gather([future for future in futures if future.status == "error"])
        locations = client.who_has(futures)
        n_threads = client.nthreads()
        assignments: dict[str, list[int]] = {}
        for index, future in enumerate(futures):
            if not locations.get(future.key):
                raise _make_lost_error()
            owner = min(locations[future.key], key=lambda worker: len(assignments.get(worker, ())))
            assignments.setdefault(owner, []).append(index)
        self._client = client
        self._workers = set(assignments)
        actor_futures = [
            client.submit(
                _Actor, build, [futures[index] for index in indices], indices,
                n_threads.get(worker, 1), actor=True, workers=[worker], pure=False,
            )
            for worker, indices in assignments.items()
        ]  # fmt: skip
        self._actors = self._gather_results(actor_futures)

    def call_method(self, method: str, *args: Any) -> list[Any]:
        """Call `method` on all actors concurrently, and return their results."""
        try:
            calls = [actor.call(method, args) for actor in self._actors]
        except (ValueError, RuntimeError) as error:  # Dask raises these for a lost actor.
            raise _make_lost_error() from error
        return self._gather_results(calls)

    def close(self) -> None:
        with suppress(WorkerLostError):
            self.call_method("close")
        self._actors = []

    def _gather_results(self, futures: Sequence[Any]) -> list[Any]:
        """Wait for `futures` in order, raising an error if a worker is lost."""
        results: list[Any] = []
        while len(results) < len(futures):
            try:
                results.append(futures[len(results)].result(timeout=_POLL_SECONDS))
            except TimeoutError:  # Dask would wait indefinitely for a lost worker.
                if not self._workers <= self._client.nthreads().keys():
                    raise _make_lost_error() from None
            except OSError as error:
                raise _make_lost_error() from error
        return results


def _make_lost_error() -> WorkerLostError:
    return WorkerLostError(
        "A Dask worker was lost during the fit, together with its sample weights. No model was "
        "fitted. Run the fit again."
    )
