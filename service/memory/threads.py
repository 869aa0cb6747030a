"""Work in a thread, on memory that a request has reserved."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

from .pool import SMALLEST_POOLED

T = TypeVar("T")


class _Uncancellable(asyncio.Future[None]):
    """A task that is cancelled while it waits for this learns so once it is done."""

    def cancel(self, msg: object = None) -> bool:
        return False


class Threads:
    """A pool that starts its threads on demand. Belongs to the event loop.

    It spares each transfer an executor's future and locks, which are all Python code.
    """

    def __init__(self, most: int, name: str) -> None:
        self.most, self.busy = most, 0
        self._name, self._started = name, 0
        self._work = queue.SimpleQueue[Callable[[], None]]()

    def submit(self, work: Callable[[], None]) -> None:
        if self._started <= self.busy and self._started < self.most:
            name = f"{self._name}-{self._started}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._started += 1
        self.busy += 1
        self._work.put(work)

    def _serve(self) -> None:
        while True:
            self._work.get()()


async def in_thread(work: Callable[[], T], threads: Threads | None = None) -> T:
    """A cancellation waits for the work, or its memory could go to another request meanwhile."""
    loop, done = asyncio.get_running_loop(), _Uncancellable()
    results: list[T] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set_result, None)

    if threads:
        threads.submit(run)
    else:
        loop.run_in_executor(None, run)
    try:
        await done
        if errors:
            raise errors[0]
        return results.pop()
    finally:
        if threads:
            threads.busy -= 1
        errors.clear()  # its traceback refers to this frame, and a cycle would keep the memory


async def offload(size: int, work: Callable[[], T]) -> T:
    """Do work on `size` bytes in a thread, unless getting there takes longer than the work."""
    return work() if size < SMALLEST_POOLED else await in_thread(work)
