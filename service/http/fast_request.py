"""A request on the fast path, and those that join it, from admission to the responses."""

import asyncio
from dataclasses import dataclass

import numpy as np

from fusedserve.models.signature import OutputPort, Port

from ..engine.jobs import Job, JobPlan
from ..errors import Disconnected, ServiceError, UploadStalled
from ..inference.pace import Pace
from ..inference.ranges import check_bounds
from ..inference.request import Options, Request
from ..memory.admission import Need
from ..memory.pool import SMALLEST_POOLED
from ..memory.slots import Slot
from ..repository.handle import ModelHandle
from ..runtime import Runtime
from ..telemetry.records import Record, server_timing
from .routes.v2_infer import JSON_LENGTH
from .statuses import error_response
from .transport.borrowed_socket import BorrowedSocket
from .transport.direct import Wire
from .transport.exchange import header_lines
from .transport.upload import DIRECT_BYTES

_JSON_LENGTH_LINE = f"{JSON_LENGTH}: %d\r\n".encode()

Caller = tuple[Wire, bytes]  # with the /v2 `id` that its response echoes


@dataclass(slots=True)
class Template:
    """What a kind of request has in common. It keeps no model alive."""

    handle: ModelHandle
    path: str
    options: Options
    plan: JobPlan
    need: Need
    inputs: list[tuple[Port, slice, slice]]  # where each lies among the values, and in the buffer
    outputs: list[tuple[OutputPort, slice]]  # in the buffer
    sent: list[
        tuple[str, int]
    ]  # the outputs that follow the response's first part, and their bytes
    has_bounds: bool
    headers: bytes
    before_id: bytes  # what comes before the output's values, on either side of a /v2 `id`
    after_id: bytes
    latest: "FastRequest | None" = None  # which the next may be able to join, until it ends

    def is_within_bounds(self, values: memoryview) -> bool:
        if len(values) < self.plan.input_bytes:
            return False
        inputs = {
            port.name: Slot(shape, values[in_body], None, port.dtype)
            for (port, in_body, _), shape in zip(self.inputs, self.plan.shapes, strict=True)
        }
        try:
            check_bounds([port for port, _, _ in self.inputs], inputs)
        except ServiceError:
            return False
        return True


class FastRequest(Request):
    """Only small requests join, and only a large one borrows its socket."""

    def __init__(
        self, runtime: Runtime, template: Template, record: Record, caller: Caller
    ) -> None:
        self.callers = [caller]  # one for each record
        self._runtime, self._template, self._wire = runtime, template, caller[0]
        self._socket: BorrowedSocket | None = None
        self._is_receiving = self._is_last = False
        self.options, self.on_end = template.options, self._conclude
        Request.__init__(self, runtime.core, template.handle, record)

    def start(self, values: memoryview) -> bool:
        template, plan = self._template, self._template.plan
        self.record.lap("receive")
        if not self.admit_now(template.need):
            return False
        is_whole = len(values) == plan.input_bytes
        if not (job := self._prepare(values, is_whole)):
            return False
        self.record.lap("admit")
        if is_whole:
            self.submit(job)
        else:
            (slot,) = job.inputs.values()
            upload = asyncio.create_task(self._receive(job, slot.memory[len(values) :]))
            self.ticket.in_use_until.append(upload)
        if plan.staged:
            job.joined_spans = [in_body for _, in_body, _ in template.inputs]
            template.latest = self
        return True

    def leave(self, wire: Wire) -> None:
        for (each, _), record in zip(self.callers, self.records, strict=True):
            if each is wire:
                record.error = record.error or self.error or Disconnected()
        if all(record.error for record in self.records):
            self.cancel(Disconnected())

    def close(self) -> None:
        if self._template.latest is self:
            self._template.latest = None
        if self._socket:
            self.ticket.on_release.append(self._socket.close)
        Request.close(self)

    def __exit__(self, failure: object, *details: object) -> None:  # type: ignore[override]
        """The memory is given back first, since a connection's next request may be waiting."""
        self.close()
        for (wire, _), record in zip(self.callers, self.records, strict=True):
            if failure or isinstance(record.error, Disconnected):
                wire.abort()
            else:
                wire.end_response(self._is_last)

    def _prepare(self, values: memoryview, is_whole: bool) -> Job | None:
        template, plan = self._template, self._template.plan
        size, buffer = template.outputs[-1][1].stop, None
        if size >= SMALLEST_POOLED and not plan.staged:
            self.ticket.buffer_bytes = size
            buffer = self.ticket.idle_buffer()
        elif is_whole:
            buffer = np.empty(size, np.uint8).data
        if buffer is None:
            return None
        inputs, outputs = {}, {}
        for (port, in_body, span), shape in zip(template.inputs, plan.shapes, strict=True):
            memory = arrived = values[in_body]
            if not plan.staged:  # or the engine copies it from where it is
                memory = buffer[span]
                memory[: len(arrived)] = arrived
            inputs[port.name] = Slot(shape, memory, None, port.dtype)
        for (output, span), shape in zip(template.outputs, plan.output_shapes, strict=True):
            outputs[output.name] = Slot(shape, buffer[span], None, output.dtype)
        job = self.prepare(plan, inputs, outputs)
        if not (plan.staged or (is_whole and plan.output_bytes <= DIRECT_BYTES)):
            if (socket := self._wire.borrow()) is None:
                return None
            self._socket = socket
        return job

    def _pace(self) -> Pace:
        return Pace(self.core.settings.transfer_timeout, self.core.settings.min_transfer_rate)

    def _return_socket(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
            self._wire.resume()

    async def _receive(self, job: Job, rest: memoryview) -> None:
        assert self._socket
        self._is_receiving = True
        try:
            await self._socket.receive_into(rest, self._pace())
            self.record.lap("receive")
            self._is_receiving = False
            if job.plan.output_bytes <= DIRECT_BYTES:
                self._return_socket()  # so that it is seen if the client leaves
            self.submit(job)
        except TimeoutError:
            self.cancel(UploadStalled())
        except OSError:
            self.cancel(Disconnected())
        except Exception:
            self.cancel(self.record.unexpected_error())

    def _conclude(self) -> None:
        if self._socket and not self.error:
            self._sending = asyncio.create_task(self._send_directly())
            return
        with self:
            assert self.job
            if self._socket and not self._is_receiving:
                self._return_socket()
            self._is_last = self._is_receiving or self._runtime.is_stopping
            failures, add = self.job.failures, self._runtime.recorder.add
            for place, record in enumerate(self.records):
                wire = self.callers[place][0]
                if error := record.error or self.error or failures.get(place):
                    self._refuse(wire, record, error)
                else:
                    wire.write(b"".join(self._response(place, record)))
                    record.lap("send")
                add(record)
            self.finish()

    async def _send_directly(self) -> None:
        with self:
            assert self._socket
            record, self._is_last = self.record, self._runtime.is_stopping
            head, first, *outputs = self._response(0, record)
            before, pace = b"".join([head, first]), self._pace()
            try:
                for output in outputs:
                    await self._socket.send(memoryview(output), pace, before)
                    before = b""
                self._return_socket()
            except OSError:  # which includes TimeoutError
                self.error = Disconnected()
            if self.error:
                record.status, record.error = error_response(self.error).status, self.error
            else:
                record.lap("send")
            self._runtime.recorder.add(record)
            self.finish()

    def _response(self, place: int, record: Record) -> list[bytes | memoryview]:
        assert self.job
        template, (wire, echoed_id) = self._template, self.callers[place]
        headers, before = template.headers, template.before_id
        if echoed_id:
            before += echoed_id + template.after_id
            headers += _JSON_LENGTH_LINE % len(before)
        parts: list[bytes | memoryview] = [b"", before]
        length = len(before)
        for name, size in template.sent:
            parts.append(self.job.outputs[name].memory[place * size : (place + 1) * size])
            length += size
        own = (headers, server_timing(record), record.id.encode())
        headers = b"%sserver-timing: %s\r\nx-request-id: %s\r\n" % own
        record.status, record.sent = 200, length
        parts[0] = wire.response_head(200, headers, length, self._is_last)
        return parts

    def _refuse(self, wire: Wire, record: Record, error: ServiceError) -> None:
        status, fields, text = error_response(error, record.path)
        record.status, record.error = status, error
        if not isinstance(error, Disconnected):
            own = {"x-request-id": record.id, "x-model-revision": record.revision}
            head = wire.response_head(status, header_lines(fields | own), len(text), self._is_last)
            wire.write(head + text)
            record.sent = len(text)
