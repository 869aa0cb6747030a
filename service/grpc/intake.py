"""Keep the messages that grpcio buffers within their share of the memory budget.

A peer can send only the start of a message until we ask for it, and its size is unknown until all
of it is here. So a read waits for its turn, which sets aside room for a large message. From then
on it counts for what its connection has received, so that an idle or slow peer takes little room.
If too many send too much after all, the latest are refused.

Once we have asked, grpcio's threads take in a message of any size up to the limit, however busy the
event loop is. That holds for calls with no tensors too, such as probes, which need no key and must
not wait behind inference. They take turns in a room of their own, and keep the turn until grpcio
has ended the read. One whose message is late is refused as soon as another needs its turn.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field

from ..errors import Disconnected, Overloaded, ServiceError, UploadStalled
from ..inference.pace import Pace
from ..settings import Settings
from .allocator import Allocator
from .connections import Connection
from .limits import CALL_BYTES, Limits
from .message import Message
from .room import Room

_LOOK_SECONDS = 0.01
_LOOK_SECONDS_PER_CONNECTION = 50e-6  # so that looking takes at most a tenth of the time
_TURN_SECONDS = 0.02
_GROWTH = 4  # a message on its way counts for this many times what has arrived
_BRISK_PATIENCE = 1.0
_SMALL_TURNS = 2  # so that one late message is in no one's way
_LATE_SECONDS = 0.05  # from the start of the call, so that calls in the queue spend it together
_STUCK_LOOKS = 10  # not seconds, which also pass while the event loop is held up

_Step = Callable[[], Awaitable[object]]


@dataclass(eq=False)
class _Read:
    outcome: asyncio.Future[Message | None]
    started: float
    has_tensors: bool
    has_turn: bool
    pace: Pace | None  # None in a stream, which may be idle for as long as it likes


@dataclass(eq=False)
class _Inflow:
    """The reads of one connection."""

    connection: Connection
    brisk_pace: Pace  # what it must keep up, if others wait for the room that it takes
    received: int  # at the last look
    settled: int  # how much of that is no longer in grpcio's buffers
    buffered: int = 0
    counted: int = 0  # in the room
    reads: list[_Read] = field(default_factory=list)


@dataclass(eq=False)
class _SmallTurn:
    """Held by a read with no tensors. It outlasts a refusal, since the message goes on arriving."""

    inflow: _Inflow
    read: _Read
    is_late: bool = False
    stuck_looks: int = 0


class Intake:
    """Belongs to the event loop."""

    def __init__(self, limits: Limits, settings: Settings) -> None:
        self.limits, self._settings = limits, settings
        self.room = Room(limits.buffered, limits.turn, limits.waiting_calls)
        # Its queue has no limit, or late calls could fill it and have a probe refused.
        self.small_room = Room(_SMALL_TURNS * limits.message, limits.message)
        self._small_turns: dict[asyncio.Future[object], _SmallTurn] = {}
        self._allocator = Allocator(limits.buffered)
        self._inflows: dict[Connection, _Inflow] = {}
        self._tasks: set[asyncio.Future[object]] = set()
        self._delivered_bytes = 0
        self._timer: asyncio.TimerHandle | None = None

    async def read_tensors(
        self, receive: _Step, connection: Connection, *, may_idle: bool
    ) -> Message | None:
        """The next inference message, or None at the end."""
        await self.room.take_turn(None if may_idle else self._settings.queue_timeout)
        inflow, read, _ = self._start(receive, connection, has_tensors=True, may_idle=may_idle)
        with self._ending(inflow, read):
            return await read.outcome

    async def read_small(
        self, receive: _Step, send_headers: _Step, connection: Connection
    ) -> Message | None:
        """The message of a call with no tensors, or None if it has none."""
        due = time.monotonic() + _LATE_SECONDS
        await self.small_room.take_turn(None)
        inflow, read, task = self._start(receive, connection, has_tensors=False, may_idle=False)
        turn = self._small_turns[task] = _SmallTurn(inflow, read)
        task.add_done_callback(self._end_small_turn)
        with self._ending(inflow, read):
            await asyncio.wait([read.outcome], timeout=due - time.monotonic())
            if not (task.done() or read.outcome.done()):
                # grpcio hands over a message that it already has before it reports a later write
                # as done. So this tells a late peer from a busy server, as no timer could.
                await send_headers()
                turn.is_late = not task.done()
                self._refuse_late()
            return await read.outcome

    @contextlib.contextmanager
    def _ending(self, inflow: _Inflow, read: _Read) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            (outcome := read.outcome).cancel()
            if not (outcome.cancelled() or outcome.exception()) and (late := outcome.result()):
                late.release()
            raise
        finally:
            self._forget(inflow, read)

    def _start(
        self, receive: _Step, connection: Connection, *, has_tensors: bool, may_idle: bool
    ) -> tuple[_Inflow, _Read, asyncio.Future[object]]:
        settings = self._settings
        outcome = asyncio.Future[Message | None]()
        pace = None if may_idle else Pace(settings.transfer_timeout, settings.min_transfer_rate)
        read = _Read(outcome, time.monotonic(), has_tensors, has_turn=has_tensors, pace=pace)
        inflow = self._inflow_of(connection)
        inflow.reads.append(read)
        self._look_soon()
        # In a task of its own: grpcio leaks a message if a cancellation overtakes it.
        self._tasks.add(task := asyncio.ensure_future(receive()))
        task.add_done_callback(lambda done: self._deliver(done, inflow, read))
        return inflow, read, task

    def _inflow_of(self, connection: Connection) -> _Inflow:
        if connection not in self._inflows:
            # The largest message, in half of the time that another call may wait.
            brisk = Pace(_BRISK_PATIENCE, 2 * self.limits.message / self._settings.queue_timeout)
            received = connection.received()
            self._inflows[connection] = _Inflow(connection, brisk, received, settled=received)
        return self._inflows[connection]

    def _deliver(self, task: asyncio.Future[object], inflow: _Inflow, read: _Read) -> None:
        self._tasks.discard(task)
        has_failed = task.cancelled() or task.exception()
        if read.outcome.done():
            return
        if has_failed:
            read.outcome.set_exception(Disconnected())
        elif not isinstance(data := task.result(), bytes):
            read.outcome.set_result(None)
        elif len(data) > CALL_BYTES and self._delivered_bytes + len(data) > self.limits.buffered:
            read.outcome.set_exception(Overloaded("queue_full"))
        else:
            inflow.settled += len(data)
            read.outcome.set_result(self._held(data))

    def _held(self, data: bytes) -> Message:
        def count(size: int) -> None:
            self._delivered_bytes += size
            self.room.add(size)

        message, size = Message(data), max(len(data), CALL_BYTES)
        count(size)
        self._allocator.note_use(len(data))
        message.on_release.append(lambda: count(-size))
        return message

    def _look_soon(self) -> None:
        if self._timer is None and (self._inflows or self._small_turns):
            seconds = _LOOK_SECONDS + _LOOK_SECONDS_PER_CONNECTION * len(self._inflows)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _look(self) -> None:
        self._timer = None
        for inflow in list(self._inflows.values()):
            self._measure(inflow)
        self._refuse_excess()
        if self.room.waiting:
            self._refuse_laggards()
        if self.small_room.waiting:
            self._drop_stuck()
            self._refuse_late()
        self._look_soon()

    def _measure(self, inflow: _Inflow) -> None:
        arrived = inflow.connection.received() - inflow.received
        inflow.received += arrived
        self._allocator.note_use(arrived)
        self._recount(inflow)
        inflow.brisk_pace.moved(arrived)
        if inflow.buffered <= CALL_BYTES:
            inflow.brisk_pace.restart()
        for read in list(inflow.reads):
            if time.monotonic() - read.started > _TURN_SECONDS:
                self._end_turn(read)
            if read.pace:
                read.pace.moved(arrived)
                if read.pace.left() < 0:
                    self._refuse(inflow, read, UploadStalled())

    def _recount(self, inflow: _Inflow) -> None:
        """An upper bound: the connection's other calls add their headers, and what they dropped."""
        most = len(inflow.reads) * self.limits.message
        inflow.settled = max(inflow.settled, inflow.received - most)
        inflow.buffered = max(inflow.received - inflow.settled, 0)
        if not inflow.connection.is_counted:
            inflow.buffered = len(inflow.reads) * self.limits.turn // _GROWTH
        before, inflow.counted = inflow.counted, min(_GROWTH * inflow.buffered, most)
        self.room.add(inflow.counted - before)

    def _refuse_excess(self) -> None:
        while large := [each for each in self._inflows.values() if each.buffered > CALL_BYTES]:
            if self._delivered_bytes + sum(each.buffered for each in large) <= self.limits.buffered:
                break
            reads = ((inflow, read) for inflow in large for read in inflow.reads)
            last = max(reads, key=lambda pair: (not pair[1].has_tensors, pair[1].started))
            self._refuse(*last, Overloaded("queue_full"))

    def _refuse_laggards(self) -> None:
        """Slow uploads may keep half of the room."""
        slow = [each for each in self._inflows.values() if each.brisk_pace.left() < 0]
        while sum(each.counted for each in slow) > self.limits.buffered // 2:
            largest = max(slow, key=lambda each: each.counted)
            self._refuse(largest, largest.reads[-1], UploadStalled())

    def _refuse_late(self) -> None:
        """One for each call that waits, the oldest first."""
        staying = [each for each in self._small_turns.values() if not each.read.outcome.done()]
        needed = len(self.small_room.waiting) - (len(self._small_turns) - len(staying))
        for turn in [each for each in staying if each.is_late][: max(needed, 0)]:
            self._refuse(turn.inflow, turn.read, Overloaded("queue_full"))

    def _drop_stuck(self) -> None:
        """Neither headers nor a refusal reach a peer that has stopped reading its connection."""
        for task, turn in list(self._small_turns.items()):
            connection = turn.inflow.connection
            turn.stuck_looks = 0 if connection.is_writable() else turn.stuck_looks + 1
            if turn.stuck_looks > _STUCK_LOOKS:
                connection.abort()  # or, if the call is over, its status leaves with the next write
                self._end_small_turn(task)

    def _end_small_turn(self, task: asyncio.Future[object]) -> None:
        if self._small_turns.pop(task, None):
            self.small_room.add(-self.limits.message)

    def _refuse(self, inflow: _Inflow, read: _Read, error: ServiceError) -> None:
        if not read.outcome.done():
            read.outcome.set_exception(error)
        self._forget(inflow, read)

    def _forget(self, inflow: _Inflow, read: _Read) -> None:
        if read in inflow.reads:
            inflow.reads.remove(read)
            if not inflow.reads:
                del self._inflows[inflow.connection]
            self._recount(inflow)
            self._end_turn(read)

    def _end_turn(self, read: _Read) -> None:
        if read.has_turn:
            read.has_turn = False
            self.room.add(-self.limits.turn)
