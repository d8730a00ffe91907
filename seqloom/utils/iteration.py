"""Iterators that work in chunks, or ahead of their reader."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched

from seqloom.utils.cores import usable_cores

_MAX_WORKERS = 6  # each holds an item in memory


def chunked[T](items: Iterable[T], size: int) -> Iterator[list[T]]:
    return map(list, batched(items, size))


def prefetch[T](endless: Iterator[T]) -> Generator[T, None, None]:
    """Makes the next item on another thread while the caller works on this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="loader") as pool:
        coming = pool.submit(lambda: next(endless))
        while True:
            ready = coming
            coming = pool.submit(lambda: next(endless))
            yield ready.result()


def parallel_map[T, U](work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map` on threads, in order and a bounded way ahead. It suits work that releases the GIL."""
    workers = min(usable_cores(), _MAX_WORKERS)
    with ThreadPoolExecutor(workers, thread_name_prefix="encode") as pool:
        running: deque[Future[U]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
