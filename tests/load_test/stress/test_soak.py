"""The soak tells thread pools that are still filling from threads that leak."""

import asyncio
import importlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
import pytest

from fusedserve.load_test.stress.soak import bounded_threads, pool_threads
from fusedserve.service.memory.threads import Threads

ROUNDS = range(20)
on_any_host = pytest.mark.parametrize("cores", [1, 2, 16, 256])


def test_pools_that_fill_late_pass():
    assert bounded_threads([38, 39, 51, 59, 60, 72], cores=16).passed  # from a real short soak


@on_any_host
def test_a_leak_of_one_thread_in_a_hundred_requests_fails(cores):
    requests_a_round = 100_000 // len(ROUNDS)
    assert not bounded_threads([38 + n * requests_a_round // 100 for n in ROUNDS], cores).passed


@on_any_host
def test_one_thread_more_than_the_pools_hold_fails(cores):
    full = 38 + pool_threads(cores)
    assert bounded_threads([38, 38, full], cores).passed
    assert not bounded_threads([38, full, full + 1], cores).passed


def test_the_allowance_is_what_the_servers_pools_hold():
    async def anyio_threads():
        return anyio.to_thread.current_default_thread_limiter().total_tokens

    importlib.import_module("fusedserve.service.server")
    ours = {
        value
        for name, module in list(sys.modules.items())
        if name.startswith("fusedserve.service.")
        for value in vars(module).values()
        if isinstance(value, Threads)
    }
    sizes = [*(pool.most for pool in ours), ThreadPoolExecutor()._max_workers]  # like asyncio's
    assert pool_threads(os.cpu_count()) == sum(sizes) + asyncio.run(anyio_threads())
