"""Running an iterator a little ahead of its consumer, on a thread."""

import collections
import contextvars
import functools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_AHEAD = 2
_END: Any = object()


def prefetched(items: Iterator[T]) -> Generator[T, None, None]:
    """The same items, of which at most two wait. Exceptions arrive in their place in the order.

    The thread ends when this generator is exhausted, closed or dropped.
    """
    context = contextvars.copy_context()
    advance: Any = functools.partial(context.run, next, items, _END)
    pool = ThreadPoolExecutor(1, thread_name_prefix="fluxlike-prefetch")
    try:
        waiting = collections.deque(pool.submit(advance) for _ in range(_AHEAD))
        while (item := waiting.popleft().result()) is not _END:
            waiting.append(pool.submit(advance))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
