import asyncio
import threading

import pytest

from fusedserve.service.memory.threads import Threads, in_thread


def started(name):
    return sum(thread.name.startswith(name) for thread in threading.enumerate())


def test_a_pool_starts_only_the_threads_that_are_needed_at_once():
    async def scenario():
        threads, together = Threads(3, "on-demand"), threading.Barrier(3, timeout=30)
        assert [await in_thread(lambda n=n: n, threads) for n in range(5)] == list(range(5))
        assert started("on-demand") == 1
        places = await asyncio.gather(*(in_thread(together.wait, threads) for _ in range(9)))
        assert sorted(places) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
        assert (started("on-demand"), threads.busy) == (3, 0)

    asyncio.run(scenario())


def test_a_thread_outlives_an_error_and_a_cancellation():
    async def scenario():
        threads, may_end = Threads(1, "sturdy"), threading.Event()
        with pytest.raises(ZeroDivisionError):
            await in_thread(lambda: 1 / 0, threads)
        task = asyncio.create_task(in_thread(lambda: may_end.wait(30), threads))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.sleep(0.01)
        assert (task.done(), threads.busy) == (False, 1)
        may_end.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await in_thread(lambda: "next", threads), threads.busy) == ("next", 0)

    asyncio.run(scenario())
