"""What every call has: the key, reading and writing within the limits, errors, and a record."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import grpc

from ..errors import (
    BadRequest,
    DeadlineExceeded,
    Disconnected,
    Overloaded,
    ServiceError,
    TooLarge,
    Unauthorized,
)
from ..inference.pace import Pace
from ..open_inference.statuses import status_of
from ..runtime import Phase, Runtime
from ..telemetry.records import Record, server_timing
from .connections import Connection, Connections
from .intake import Intake
from .limits import Limits
from .message import Inflater, Message
from .wire import SMALL_BYTES, parse

_EARLY_SECONDS = 0.05  # a client gives up at its deadline, a little before we reach it
_MOST_DETAILS = 1000  # characters: clients refuse metadata of more than 8 KiB
_PHASE_SECONDS = 0.1


class Method(NamedTuple):
    serve: Callable[["Call"], Awaitable[None]]
    is_probe: bool = False  # it needs no key, and is neither logged nor counted
    keeps_records: bool = False  # of its own requests, so that only its failure is recorded
    is_endless: bool = False  # no timeout ends its calls, so their number is limited


class Calls:
    """What the calls of one server share."""

    def __init__(self, runtime: Runtime, limits: Limits, port: int) -> None:
        self.runtime, self.intake = runtime, Intake(limits, runtime.settings)
        self.inflater = Inflater(SMALL_BYTES, runtime.settings.queue_timeout)
        self.stopping = asyncio.Event()  # tells streams to end, which otherwise never would
        self._connections = Connections(port)
        self._endless = collections.Counter[str]()  # by path, so that probes cannot crowd out work
        self._phase_watch: asyncio.Task[None] | None = None

    def handler(self, path: str, method: Method) -> Any:
        """To grpcio every method streams both ways, so that it reads and writes when we say."""

        async def handle(_: object, context: Any) -> None:
            with self._connections.using(context.peer()) as connection:
                await Call(self, path, context, connection).run(method)

        return grpc.stream_stream_rpc_method_handler(handle)

    @contextlib.contextmanager
    def endless_call(self, path: str) -> Iterator[None]:
        if self._endless[path] >= self.intake.limits.waiting_calls:
            raise Overloaded("queue_full")
        self._endless[path] += 1
        try:
            yield
        finally:
            self._endless[path] -= 1

    async def until_phase_changes(self) -> None:
        """Or the server stops. All who wait share one poll."""
        if self._phase_watch is None or self._phase_watch.done():
            self._phase_watch = asyncio.create_task(self._poll(self.runtime.phase))
        await asyncio.shield(self._phase_watch)

    async def _poll(self, phase: Phase) -> None:
        while self.runtime.phase is phase and not self.stopping.is_set():
            await asyncio.sleep(_PHASE_SECONDS)


class Call:
    def __init__(self, calls: Calls, path: str, context: Any, connection: Connection) -> None:
        self.calls, self.runtime, self.context = calls, calls.runtime, context
        self.metadata: dict[str, Any] = dict(context.invocation_metadata())
        self._path, self._connection = path, connection
        self._timeout: float | None = context.time_remaining()
        self.record = self.new_record()

    def new_record(self) -> Record:
        metadata = self.metadata
        record = Record("POST", self._path, metadata.get("x-request-id", ""))
        record.traceparent = metadata.get("traceparent", "")
        record.tracestate, record.is_grpc = metadata.get("tracestate", ""), True
        return record

    async def run(self, method: Method) -> None:
        record = self.record
        counted = self.calls.endless_call if method.is_endless else contextlib.nullcontext
        try:
            with self.catching(record):
                if not method.is_probe:
                    self._check_key()
                with counted(self._path):
                    await method.serve(self)
        finally:
            if not method.is_probe and (record.error or not method.keeps_records):
                self.keep(record)
        if record.error:
            self.fail(record.error)
        # Trailers leave with the status. Initial metadata would take a write of its own.
        self.context.set_trailing_metadata(tuple(_trailers(record).items()))

    def fail(self, error: ServiceError) -> None:
        """Set the status with which the call will end."""
        self.context.set_code(grpc.StatusCode[status_of(error).grpc])
        self.context.set_details(str(error)[:_MOST_DETAILS])

    @contextlib.contextmanager
    def catching(self, record: Record) -> Iterator[None]:
        """Notes in the record what went wrong. Only a cancellation goes further."""
        try:
            yield
        except Disconnected:
            record.error = record.error or self._why_gone()
        except ServiceError as error:
            record.error = record.error or error.with_traceback(None)  # lets go of its buffers
            error.__context__ = None
        except asyncio.CancelledError:
            record.error = record.error or self._why_gone()
            raise
        except Exception:
            record.error = record.unexpected_error()

    def keep(self, record: Record) -> None:
        record.status = status_of(record.error).http if record.error else 200
        self.runtime.recorder.add(record)

    async def read_tensors(self, may_idle: bool = False) -> Message | None:
        """The next inference message as it arrived, or None at the end of the call."""
        intake, receive = self.calls.intake, self.context.read
        return await intake.read_tensors(receive, self._connection, may_idle=may_idle)

    async def read(self, kind: Any) -> Any:
        """The call's one message, which is small."""
        intake, receive = self.calls.intake, self.context.read
        message = await intake.read_small(receive, self.send_headers, self._connection)
        with message or self.no_message() as given:
            self.record.received = len(given.data)
            if len(given.data) > SMALL_BYTES:
                raise TooLarge(f"A {kind.DESCRIPTOR.name} takes at most {SMALL_BYTES:,} bytes.")
            await self.calls.inflater.inflate(given, SMALL_BYTES)
            return parse(kind, given.data)

    def no_message(self) -> NoReturn:
        if not self.context.peer():  # the client has left, or grpcio has refused the message's size
            raise Disconnected
        raise BadRequest("The call has no message.")

    async def write(self, data: bytes, record: Record) -> None:
        """Returns once grpcio has sent it. A peer that stops reading loses its connection."""
        with _cancelled_if_gone(), _WatchedResponse(self._connection, len(data), self.runtime):
            await self.context.write(data)
        record.sent += len(data)

    async def send_headers(self) -> None:
        """Ahead of the first write, which would otherwise carry them, and may be given up."""
        with _cancelled_if_gone():
            await self.context.send_initial_metadata(())

    async def until_disconnected(self) -> None:
        await asyncio.Future()  # grpcio cancels the call's task instead

    def excuse_delay(self) -> None:
        """The upload is over before a request waits for anything."""

    def _check_key(self) -> None:
        given = self.metadata.get("authorization", "")
        if not self.runtime.is_authorised(given if given.isascii() else ""):
            raise Unauthorized(
                "The API key is missing or wrong: send the metadata authorization: Bearer <key>."
            )

    def _why_gone(self) -> ServiceError:
        if self._timeout is not None and self.context.time_remaining() < _EARLY_SECONDS:
            return DeadlineExceeded(round(self._timeout, 3))
        return Disconnected()


@contextlib.contextmanager
def _cancelled_if_gone() -> Iterator[None]:
    """Were the handler to return, grpcio would send the headers again, and log that it cannot."""
    try:
        yield
    except grpc.aio.InternalError:
        raise asyncio.CancelledError from None


def _trailers(record: Record) -> dict[str, str]:
    """What the headers of an HTTP response would say."""
    trailers = {"x-request-id": record.id}
    if record.revision:
        timing = server_timing(record).decode()
        trailers |= {"x-model-revision": record.revision, "server-timing": timing}
    return trailers


class _WatchedResponse:
    """Holds a response to the same pace as HTTP does."""

    def __init__(self, connection: Connection, size: int, runtime: Runtime) -> None:
        patience, rate = runtime.settings.transfer_timeout, runtime.settings.min_transfer_rate
        self._connection, self._sent = connection, connection.sent()
        self._pace, self._seconds = Pace(patience, rate), patience / 4
        # The connection's other calls can keep up the pace, but not for ever.
        self._deadline = time.monotonic() + patience + size / rate

    def __enter__(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._look)

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        before, self._sent = self._sent, self._connection.sent()
        self._pace.moved(self._sent - before)
        if self._pace.left() < 0 or time.monotonic() > self._deadline:
            self._connection.abort()
        else:
            self.__enter__()
