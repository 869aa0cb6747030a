"""Move large bodies between a socket and their buffer, with no copy in between.

For a fast peer, one blocking call in a thread moves many megabytes with the GIL released, so
several clients use several cores. A slow peer is served from the event loop, by calls that never
block. The caller keeps the loop's own transport off the socket in the meantime.
"""

import asyncio
import contextlib
import ctypes
import functools
import mmap
import os
import socket
import struct
import termios
import time
from collections.abc import Callable

from ...inference.pace import Pace
from ...memory.threads import Threads, in_thread
from .descriptors import is_spare

_CORES = os.cpu_count() or 1
_THREADS = Threads(min(32, 4 * _CORES), "fusedserve-socket")
# Apart, so that refused uploads never take the threads, or the cores, of those that are served.
_DISCARDERS = Threads(max(2, _CORES // 4), "fusedserve-discard")
# With MSG_TRUNC Linux drops what it receives, so these pages are never touched.
_SINK = mmap.mmap(-1, 16 * 2**20)

_LOOP_BYTES = 256 * 1024  # the most that one call on the event loop copies
# A blocking call waits this long in all. A peer earns one by being that far ahead of this rate.
_WAIT_SECONDS = 0.01
_FAST_BYTES_PER_SECOND = 20e6
_WAIT_TIMEVAL = struct.pack("ll", 0, int(_WAIT_SECONDS * 1e6))
_LIBC = ctypes.PyDLL(None, use_errno=True)
_FIONBIO = ctypes.c_ulong(termios.FIONBIO)
_WAIT_FOR_ALL = int(socket.MSG_WAITALL)  # `|` on the enum runs Python code

Call = Callable[[int, int, int], int]  # takes a start, an end and flags; returns the bytes moved


class Lender:
    """Lends a duplicate of one connection's socket, which stays valid if the loop closes its own.

    It keeps the duplicate between loans, since making one takes eight system calls.
    """

    def __init__(self, descriptor: int) -> None:
        self.credit = 0.0  # the seconds by which the peer is ahead of that rate, over all transfers
        self._descriptor, self._is_closed = descriptor, False
        self._idle: socket.socket | None = None

    def lend(self) -> "BorrowedSocket | None":
        """None if there is no descriptor to spare."""
        duplicate, self._idle = self._idle or self._duplicate(), None
        return BorrowedSocket(duplicate, self) if duplicate else None

    def take_back(self, duplicate: socket.socket) -> None:
        if self._is_closed or self._idle:
            duplicate.close()
        else:
            self._idle = duplicate

    def close(self) -> None:
        """The connection only ends with its last descriptor."""
        self._is_closed = True
        if self._idle:
            self._idle.close()

    def _duplicate(self) -> socket.socket | None:
        with contextlib.ExitStack() as unless_lent, contextlib.suppress(OSError):
            duplicate = unless_lent.enter_context(socket.socket(fileno=os.dup(self._descriptor)))
            if not is_spare(duplicate.fileno()):
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _WAIT_TIMEVAL)
                duplicate.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _WAIT_TIMEVAL)
                duplicate.settimeout(None)  # whatever default a model's code has set
                unless_lent.pop_all()
                return duplicate
        return None


class BorrowedSocket:
    """Transfers raise TimeoutError when the pace runs out, and OSError when the peer is gone."""

    def __init__(self, duplicate: socket.socket, lender: Lender) -> None:
        self._socket, self._lender, self._is_returned = duplicate, lender, False
        _set_blocking(duplicate, True)

    def close(self) -> None:
        if not self._is_returned:
            self._is_returned = True
            _set_blocking(self._socket, False)  # the flag is shared with the loop's descriptor
            self._lender.take_back(self._socket)

    async def receive_into(self, view: memoryview, pace: Pace) -> None:
        def receive(start: int, end: int, flags: int) -> int:
            return self._socket.recv_into(view[start:end], 0, flags | _WAIT_FOR_ALL)

        await self._transfer(receive, len(view), pace)

    async def discard(self, count: int, pace: Pace) -> None:
        def drop(start: int, end: int, flags: int) -> int:
            size = min(end - start, len(_SINK))
            return self._socket.recv_into(_SINK, size, flags | _WAIT_FOR_ALL | socket.MSG_TRUNC)

        await self._transfer(drop, count, pace, refused=True)

    async def send(self, view: memoryview, pace: Pace, head: bytes = b"") -> None:
        def send(start: int, end: int, flags: int) -> int:
            body = view[max(0, start - len(head)) : max(0, end - len(head))]
            return self._socket.sendmsg([head[start:end], body], (), flags)

        await self._transfer(send, len(head) + len(view), pace, writing=True)

    async def _transfer(
        self, call: Call, total: int, pace: Pace, writing: bool = False, refused: bool = False
    ) -> None:
        done, has_tried, lender = 0, False, self._lender
        while done < total:
            is_fast, count, started = lender.credit >= _WAIT_SECONDS, 0, time.monotonic()
            with contextlib.suppress(BlockingIOError):
                if is_fast and refused:
                    count = await in_thread(functools.partial(call, done, total, 0), _DISCARDERS)
                elif is_fast and _THREADS.busy < _THREADS.most:
                    count = await in_thread(functools.partial(call, done, total, 0), _THREADS)
                else:
                    if has_tried:
                        await self._wait_for_peer(pace, writing)
                    has_tried = True
                    count = call(done, min(total, done + _LOOP_BYTES), socket.MSG_DONTWAIT)
                if count == 0:
                    raise ConnectionResetError
                done += count
                pace.moved(count)
            # Up to two waits ahead, so a peer that stops has a thread for just one more.
            left = max(0.0, lender.credit - (time.monotonic() - started))
            lender.credit = min(left + count / _FAST_BYTES_PER_SECOND, 2 * _WAIT_SECONDS)
            if done < total and pace.left() <= 0:
                raise TimeoutError

    async def _wait_for_peer(self, pace: Pace, writing: bool) -> None:
        """Returns at the deadline too: a socket can take data long before it counts as writable."""
        loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), self._socket.fileno()
        (loop.add_writer if writing else loop.add_reader)(descriptor, ready.set)
        timer = loop.call_later(pace.left(), ready.set)
        try:
            await ready.wait()
        finally:
            timer.cancel()
            (loop.remove_writer if writing else loop.remove_reader)(descriptor)
            _set_blocking(self._socket, True)  # uvloop makes whatever it watches non-blocking


def _set_blocking(duplicate: socket.socket, blocks: bool) -> None:
    """Unlike `setblocking` it keeps the GIL, which a thread would otherwise take from the loop."""
    if _LIBC.ioctl(duplicate.fileno(), _FIONBIO, ctypes.byref(ctypes.c_int(not blocks))):
        raise OSError(ctypes.get_errno(), "The socket's mode cannot be set")
