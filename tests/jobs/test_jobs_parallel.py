import asyncio

import pytest

from reef_azbatch.jobs.account import in_parallel


def test_parallel_calls_keep_their_order_and_their_limit():
    running, counts = set(), []

    async def double(number):
        running.add(number)
        await asyncio.sleep(0)
        counts.append(len(running))
        running.remove(number)
        return 2 * number

    assert asyncio.run(in_parallel(double, range(10), 3)) == list(range(0, 20, 2))
    assert max(counts) == 3


def test_a_failed_call_is_raised_once_the_others_have_stopped():
    stopped = []

    async def work(number):
        if number == 2:
            raise OSError("full")
        try:
            await asyncio.Event().wait()
        finally:
            stopped.append(number)

    async def main():
        with pytest.raises(OSError, match="full"):
            await in_parallel(work, range(3))
        assert sorted(stopped) == [0, 1]

    asyncio.run(main())
