"""Admit requests by the memory that they will need, before their data is read."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from ..errors import Overloaded, TooLarge, Unavailable
from .pool import SMALLEST_POOLED, Block, HostPool, block_size
from .threads import in_thread

BUFFERED_BYTES = 512 * 1024  # of a body, outside its own buffer: two reads from the socket
_BUFFERED_SHARE = 0.1
_LEAST_BUFFERED_BYTES = 16 * 2**20
_SMALL_SHARE = 16  # small requests that pass hold at most one part in this many of the budget


@dataclass(slots=True)
class Need:
    host: int = 0
    device: int = 0

    @classmethod
    def on(cls, device: torch.device, host_bytes: int, device_bytes: int) -> Self:
        """A CPU works in host memory."""
        on_gpu = device.type == "cuda"
        return cls(host_bytes, device_bytes) if on_gpu else cls(host_bytes + device_bytes)

    def __add__(self, other: "Need") -> "Need":
        return Need(self.host + other.host, self.device + other.device)

    def __sub__(self, other: "Need") -> "Need":
        return Need(self.host - other.host, self.device - other.device)

    def fits(self, room: "Need") -> bool:
        return self.host <= room.host and self.device <= room.device


NOTHING = Need()
Decision = asyncio.Future[Unavailable | None]  # ends a wait: None admits the request


class _Waiter(NamedTuple):
    ticket: "Ticket"
    need: Need
    decision: Decision

    @property
    def is_growing(self) -> bool:
        return self.ticket.held is not NOTHING


class Admission:
    """First come, first served, with two exceptions.

    A request that holds memory and needs more goes first, since it gives it all back by ending.
    A later request passes if it cannot delay the first, or if it is small and the first could not
    start yet anyway.
    """

    def __init__(self, budget: Need, pool: HostPool, max_queue: int) -> None:
        self.budget = budget
        self.pool = pool
        self.reserved = Need()  # the only one that changes
        self.waiting: list[_Waiter] = []
        self._max_queue = max_queue
        self._overtakers: set[Ticket] = set()

    def ticket(self) -> "Ticket":
        return Ticket(self)

    def request(self, ticket: "Ticket", need: Need) -> Decision | None:
        """Hold `need` in all and return None, or return the future of a place in the queue."""
        self.check_possible(need)
        is_growing = ticket.held is not NOTHING
        if self._try_admit(ticket, need, first=not self.waiting):
            if is_growing:  # or shrinking
                self._admit_waiting()
            return None
        if not is_growing and self._queue_is_full():
            raise Overloaded("queue_full")
        waiter = _Waiter(ticket, need, asyncio.get_running_loop().create_future())
        place = sum(other.is_growing for other in self.waiting) if is_growing else len(self.waiting)
        ticket.queued = True
        self.waiting.insert(place, waiter)
        self._break_deadlock()
        return waiter.decision

    def admit_now(self, ticket: "Ticket", need: Need) -> bool:
        """Add `need` to what the ticket holds, unless that would mean a wait."""
        reserved, budget, held = self.reserved, self.budget, ticket.held
        host, device = reserved.host + need.host, reserved.device + need.device
        if self.waiting or host > budget.host or device > budget.device:
            return False
        reserved.host, reserved.device = host, device
        ticket.held = (
            need if held is NOTHING else Need(held.host + need.host, held.device + need.device)
        )
        return True

    def release(self, ticket: "Ticket") -> None:
        if ticket.queued:
            self.waiting = [waiter for waiter in self.waiting if waiter.ticket is not ticket]
        self._overtakers.discard(ticket)
        self._hold(ticket, NOTHING)
        if self.waiting:
            self._admit_waiting()

    def refuse_waiting(self, refusal: Unavailable) -> None:
        while self.waiting:
            self._end_wait(self.waiting[0], refusal)

    async def trim_pool(self) -> None:
        """Keep idle blocks and reservations together within the budget."""
        if evicted := self.pool.evict(self.budget.host - self.reserved.host):
            await asyncio.to_thread(self.pool.destroy, evicted)

    def _queue_is_full(self) -> bool:
        """A waiting request holds the start of its body, outside the budget."""
        if len(self.waiting) >= self._max_queue:
            return True
        buffered = sum(min(need.host, BUFFERED_BYTES) for _, need, _ in self.waiting)
        return buffered >= max(self.budget.host * _BUFFERED_SHARE, _LEAST_BUFFERED_BYTES)

    def _admit_waiting(self) -> None:
        count = -1
        while 0 < len(self.waiting) != count:  # one that grows in one memory may free the other
            count = len(self.waiting)
            for waiter in list(self.waiting):
                if self._try_admit(waiter.ticket, waiter.need, first=waiter is self.waiting[0]):
                    self._end_wait(waiter, None)
            self._break_deadlock()

    def _break_deadlock(self) -> None:
        """If those that grow wait only for each other, refuse the one that loses the least."""
        growing = [waiter for waiter in self.waiting if waiter.is_growing]
        held = sum((waiter.ticket.held for waiter in growing), NOTHING)
        if growing and not any((held - w.ticket.held + w.need).fits(self.budget) for w in growing):
            self._end_wait(min(growing, key=lambda w: w.ticket.held.host), Overloaded("queue_full"))

    def _end_wait(self, waiter: _Waiter, refusal: Unavailable | None) -> None:
        self.waiting.remove(waiter)
        waiter.ticket.queued = False
        if refusal is None:  # or a trim could free its block before it wakes, to be pinned anew
            waiter.ticket.take_block()
        waiter.decision.set_result(refusal)

    def _try_admit(self, ticket: "Ticket", need: Need, first: bool) -> bool:
        if not (self.reserved - ticket.held + need).fits(self.budget):
            return False
        if not first and ticket.held is NOTHING:
            if not self._may_overtake(need):
                return False
            self._overtakers.add(ticket)
        self._hold(ticket, need)
        return True

    def _may_overtake(self, need: Need) -> bool:
        first, budget = self.waiting[0], self.budget
        passed = sum((other.held for other in self._overtakers - {first.ticket}), NOTHING)
        if (first.need + passed + need).fits(budget):
            return True
        small = Need(budget.host // _SMALL_SHARE, budget.device // _SMALL_SHARE)
        is_blocked = not (self.reserved - passed - first.ticket.held + first.need).fits(budget)
        return is_blocked and (passed + need).fits(small)

    def _hold(self, ticket: "Ticket", need: Need) -> None:
        self.reserved.host += need.host - ticket.held.host
        self.reserved.device += need.device - ticket.held.device
        ticket.held = need

    def check_possible(self, need: Need) -> None:
        if not need.fits(self.budget):
            kind, wanted, most, flag = (
                ("host", need.host, self.budget.host, "--max-inflight-bytes")
                if need.host > self.budget.host
                else ("GPU", need.device, self.budget.device, "--max-device-bytes")
            )
            raise TooLarge(
                f"The request needs {wanted:,} bytes of {kind} memory, counting its output and "
                f"workspace, and the server has {most:,} ({flag}); send a smaller one."
            )


class Ticket:
    """One request's reservation, its buffer, and whatever else it borrows."""

    def __init__(self, admission: Admission) -> None:
        self.held = NOTHING
        self.queued = False
        self.buffer_bytes = 0  # what its reservation includes for `buffer`
        self.in_use_until: list[asyncio.Future[None]] = []  # by jobs, uploads and verifications
        self.on_release: list[Callable[[], object]] = []
        self._admission = admission
        self._block: Block | None = None

    def take_block(self) -> None:
        if self._block is None and self.buffer_bytes >= SMALLEST_POOLED:
            self._block = self._admission.pool.take(block_size(self.buffer_bytes))

    def idle_buffer(self) -> memoryview | None:
        """Like `buffer`, but only if the pool has a block ready."""
        self.take_block()
        return self._block.memory[: self.buffer_bytes].data if self._block else None

    async def buffer(self) -> memoryview:
        """Once the `block_size` of `buffer_bytes` is reserved."""
        size = self.buffer_bytes
        self.take_block()
        await self._admission.trim_pool()
        if size < SMALLEST_POOLED:
            return memoryview(bytearray(size))
        if self._block is None:
            try:
                await in_thread(functools.partial(self._create_block, block_size(size)))
            except (OSError, MemoryError):
                raise Unavailable("The host is out of memory.", refusal="out_of_memory") from None
        assert self._block
        return self._block.memory[:size].data

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for future in self.in_use_until:
            if not future.done():
                future.add_done_callback(lambda _: self.close())
                return
        self._release()

    def _create_block(self, size: int) -> None:
        self._block = self._admission.pool.create(size)  # so that a cancellation cannot lose it

    def _release(self) -> None:
        if self._block is not None:
            self._admission.pool.give_back(self._block)
        self._block = None
        self._admission.release(self)
        while self.on_release:
            self.on_release.pop()()
