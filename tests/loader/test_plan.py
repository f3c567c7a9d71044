"""Every small case of cutting an epoch into steps."""

from itertools import product

import numpy as np
import pytest

from sparseloader.loader.plan import Batching, Plan


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
def test_every_position_comes_once_in_batches_of_allowed_sizes(world_size):
    for n, size, least in product(range(70), (1, 2, 5, 8), (1, 2, 4, 8)):
        if least > size:
            continue
        batching = Batching(size, least, drop_last=False)
        if not any(least * k <= n <= size * k for k in range(0, n + 1, world_size)):
            with pytest.raises(ValueError, match="drop_last"):
                Plan.of(n, 0, batching, world_size)
            continue
        plan = Plan.of(n, 0, batching, world_size)
        assert plan.n_steps == -(-n // (size * world_size))
        batches = [
            plan.batches(range(step, step + 1), rank)[0]
            for step, rank in product(range(plan.n_steps), range(world_size))
        ]
        assert [position for batch in batches for position in batch] == list(range(n))
        assert all(least <= len(batch) <= size for batch in batches)
        short = [len(batch) for batch in batches if len(batch) < size]
        assert not short or np.ptp(short) <= 1
