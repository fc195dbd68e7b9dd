"""An ordered, bounded map over a thread pool."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    workers: int,
    buffer_size: int | None = None,
) -> Iterator[Result]:
    """Yield results in order, at most `buffer_size` ahead. With no `workers`, use this thread.

    The bound limits memory, and the work that is left to finish after Ctrl-C.
    """
    if not workers:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(workers) as executor:
        yield from executor.map(function, items, buffersize=buffer_size or 2 * workers)
