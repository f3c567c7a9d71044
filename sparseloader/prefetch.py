"""Reading ahead on a few threads, in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

_BUDGET_BYTES = 1 << 28

Task = TypeVar("Task")
Result = TypeVar("Result")


def map_ahead(
    function: Callable[[Task], Result], tasks: Sequence[Task], task_bytes: int
) -> Iterator[Result]:
    """``map(function, tasks)``, where each call needs about `task_bytes` and drops the GIL.

    Calls should keep to numpy: torch would start a team of threads for each of these.
    """
    window = max(1, _BUDGET_BYTES // max(task_bytes, 1))
    n_threads = min(torch.get_num_threads(), window, len(tasks))
    if n_threads <= 1:
        yield from map(function, tasks)
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(n_threads, thread_name_prefix="sparseloader-read")
    try:
        for task in tasks:
            if len(pending) >= min(window, 2 * n_threads):
                yield pending.popleft().result()
            pending.append(pool.submit(function, task))
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
