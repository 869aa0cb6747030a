"""The lean route: a request that repeats the one before it, in all but the tensor's values.

Most clients send the same bytes ahead of every tensor. Once the ordinary route has answered such
a request, all that it decided (key, model, format, shape, memory) holds for the next one on that
connection, which then needs no parsing and no ASGI call.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import orjson

from ..models.served import LoadedModel
from ..models.signature import INPUT, OUTPUT
from .admission import Need, Ticket
from .engine.jobs import Job, Plan, Slot, Task
from .errors import ApiError, DeadlineExceeded, Disconnected, UploadStalled
from .http.direct import BorrowedSocket, Wire
from .http.exchange import new_request_id, server_timing
from .http.pace import Pace
from .http.upload import DIRECT_BYTES
from .records import CLIENT_LEFT, Record, record
from .state import Phase, Service


def is_repeatable(model: LoadedModel, plan: Plan) -> bool:
    """One float32 tensor each way, one slice, and an answer that is written in one piece."""
    one_piece = plan.rows <= plan.slice_rows and plan.output_bytes <= DIRECT_BYTES
    return model.is_float32_each_way and one_piece


@dataclass(frozen=True, slots=True)
class Recipe:
    service: Service
    model: LoadedModel
    shape: tuple[int, ...]
    plan: Plan
    need: Need
    path: str
    buffer_bytes: int  # the input, then the output
    body_bytes: int
    answer_headers: bytes
    answer_start: bytes  # what comes before the output's values

    def start(self, values: memoryview, wire: Wire) -> Callable[[], None] | None:
        """Return what to call if the client leaves, or None to leave it to the ordinary route."""
        service, plan = self.service, self.plan
        if service.phase is not Phase.READY or self.model.name in service.watch.on_reference:
            return None
        ticket = service.admission.ticket()
        if not service.admission.admit_now(ticket, self.need):
            return None
        if plan.staged and len(values) == plan.input_bytes:
            run = _Run(self, ticket, wire, values, memoryview(bytearray(plan.output_bytes)))
            run.submit()
            return run.abandon
        buffer = ticket.idle_buffer(self.buffer_bytes)
        socket = wire.borrow() if buffer else None
        if buffer is None or socket is None:
            ticket.close()
            return None
        buffer[: len(values)] = values
        run = _Run(self, ticket, wire, buffer[: plan.input_bytes], buffer[-plan.output_bytes :])
        run.receive(socket, buffer[len(values) : plan.input_bytes])
        return run.abandon


class _Run:
    __slots__ = ("_deadline", "_job", "_recipe", "_started", "_ticket", "_upload", "_wire")

    def __init__(
        self, recipe: Recipe, ticket: Ticket, wire: Wire, values: memoryview, output: memoryview
    ) -> None:
        self._recipe, self._ticket, self._started = recipe, ticket, time.perf_counter()
        self._wire: Wire | None = wire  # until the request has had its answer
        self._upload: asyncio.Task[None] | None = None
        inputs = {INPUT: Slot(recipe.shape, values)}
        outputs = {OUTPUT: Slot(recipe.plan.output_shape, output)}
        self._job = Job(recipe.model, Task.FUSED, recipe.plan, inputs, outputs)
        recipe.service.in_flight += 1

    def receive(self, socket: BorrowedSocket, rest: memoryview) -> None:
        self._upload = asyncio.create_task(self._receive(socket, rest))

    def submit(self) -> None:
        service, job = self._recipe.service, self._job
        job.done.add_done_callback(self._finish)
        seconds = service.settings.request_timeout
        self._deadline = job.done.get_loop().call_later(seconds, self._expire, seconds)
        service.engine.offer(job, job.rows)

    def abandon(self) -> None:
        self._recipe.service.engine.withdraw(self._job, Disconnected())
        if self._wire:
            self._conclude(new_request_id(), CLIENT_LEFT, 0, None)

    async def _receive(self, socket: BorrowedSocket, rest: memoryview) -> None:
        settings, wire = self._recipe.service.settings, self._wire
        pace = Pace(settings.transfer_timeout, settings.min_transfer_rate)
        try:
            with contextlib.closing(socket):
                await socket.receive_into(rest, pace)
        except OSError as error:
            self._ticket.close()
            if isinstance(error, TimeoutError):
                self._refuse(UploadStalled())
            elif wire:
                wire.abort()
        else:
            self._job.seconds["receive"] = time.perf_counter() - self._started
            if wire:
                wire.resume()
            self.submit()
        self._upload = None

    def _expire(self, seconds: float) -> None:
        self._recipe.service.engine.withdraw(self._job, Disconnected())
        self._refuse(DeadlineExceeded(seconds))

    def _finish(self, _: asyncio.Future[None]) -> None:
        recipe, job = self._recipe, self._job
        self._deadline.cancel()
        if isinstance(job.error, ApiError):
            self._refuse(job.error)
        elif self._wire:
            timing = server_timing(job.seconds, self._started).encode()
            headers = b"%sserver-timing: %s\r\n" % (recipe.answer_headers, timing)
            self._answer(200, headers, recipe.answer_start + job.outputs[OUTPUT].memory, None)
        self._ticket.close()

    def _refuse(self, error: ApiError) -> None:
        headers = {"content-type": "application/json"} | error.headers
        self._answer(
            error.status, header_lines(headers), orjson.dumps({"error": str(error)}), error
        )

    def _answer(self, status: int, headers: bytes, body: bytes, error: ApiError | None) -> None:
        if wire := self._wire:
            request_id = new_request_id()
            self._conclude(request_id, status, len(body), error)
            headers += b"x-request-id: %s\r\n" % request_id.encode()
            service = self._recipe.service
            last = service.phase is not Phase.READY or isinstance(error, UploadStalled)
            wire.reply(status, headers, body, last)
            if not error and service.watch.wants() and (ticket := service.watch.admit(self._job)):
                self._ticket.in_use_until = service.watch.start(ticket, self._job, request_id)

    def _conclude(self, request_id: str, status: int, sent: int, error: ApiError | None) -> None:
        recipe, self._wire = self._recipe, None
        recipe.service.in_flight -= 1
        stages = {**self._job.seconds, "total": time.perf_counter() - self._started}
        moved = (recipe.body_bytes, sent)
        about = (request_id, "POST", recipe.path, recipe.model.name, recipe.plan.rows)
        record(recipe.service, Record(*about, status, *moved, stages, error))


def header_lines(headers: dict[str, str]) -> bytes:
    return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
