"""Working one item ahead of the caller, on a thread that lives no longer than the iteration."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

THREAD_NAME = "sparseloader-fetch"


def one_ahead(
    function: Callable[[Item], Result], items: Iterable[Item], on_start: Callable[[], None] | None
) -> Generator[Result, None, None]:
    """``map(function, items)``. An error is raised in the caller, in its item's turn."""
    pool = ThreadPoolExecutor(1, THREAD_NAME, on_start)
    pending = []
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) == 2:
                yield pending.pop(0).result()
        while pending:
            yield pending.pop(0).result()
    finally:
        # The garbage collector may close this generator from the pool's own thread.
        pool.shutdown(
            not threading.current_thread().name.startswith(THREAD_NAME), cancel_futures=True
        )
