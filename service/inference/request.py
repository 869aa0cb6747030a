"""A request's life cycle, as plain steps that never wait: plan, admit, submit, finish, close.

The fast path takes these steps from callbacks. `AsyncRequest` takes them in a coroutine. A small
request may instead join one like it whose job is still waiting, and share all the later steps.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import NamedTuple, Self

from fusedserve.models.signature import Shapes

from ..engine.jobs import Job, JobPlan, Task, plan_job
from ..errors import BadRequest, Disconnected, ServiceError, quote
from ..memory.admission import BUFFERED_BYTES, Need
from ..memory.pool import block_size
from ..memory.slots import Slot
from ..repository.handle import ModelHandle
from ..telemetry.records import Record
from .core import Core

_BOOKKEEPING_BYTES = 16 * 1024
# Those that share a job have the last one's deadline, so the first one's is late by up to this.
_JOINING_SECONDS = 0.005


class Options(NamedTuple):
    verify: bool = False
    reference: bool = False
    timeout: float | None = None
    outputs: tuple[str, ...] = ()  # the names of those to send; by default, all

    def checked(self) -> "Options":
        if self.verify and self.reference:
            raise BadRequest(
                "verify with backend=reference would compare the reference with itself."
            )
        return self


class Request:
    """It leases its model and counts as in flight until its `with` block ends.

    Its memory and its lease are given back then, or once nothing uses them any more.
    """

    options = Options()
    job: Job | None = None  # the latest
    error: ServiceError | None = None
    on_end: Callable[[], None] | None = None  # called once: the job is done, or `error` is set
    deadline = timeout = math.inf

    def __init__(self, core: Core, handle: ModelHandle, record: Record) -> None:
        self.core, self.handle, self.model, self.record = core, handle, handle.model, record
        record.model, record.revision = handle.name, handle.revision
        self.records = [record]  # and those that join
        self.ticket = core.admission.ticket()
        self.ticket.on_release.append(handle.lease())
        core.in_flight.add(self)
        # Decided once, so that a mismatch meanwhile cannot change what was planned.
        self._is_switched = handle.on_reference is not None

    @property
    def task(self) -> Task:
        return Task.REFERENCE if self.options.reference or self._is_switched else Task.FUSED

    def picked_outputs(self) -> list[str]:
        """The names of those to send, in the model's order."""
        known, asked = [port.name for port in self.model.outputs], self.options.outputs
        if unknown := [name for name in asked if name not in known]:
            has = f"one, {known[0]!r}" if len(known) == 1 else known
            raise BadRequest(f"The request has the outputs {quote(unknown)}; the model has {has}.")
        return [name for name in known if name in asked] if asked else known

    def plan(self, shapes: Shapes, resident: bool = False) -> JobPlan:
        return self.handle.cached(plan_job, shapes, self.task, resident)

    def need(self, plan: JobPlan, buffer_bytes: int, scratch_bytes: int = 0) -> Need:
        """With a buffer for its tensors, and scratch memory for reading and writing them."""
        host = block_size(buffer_bytes) + min(buffer_bytes, BUFFERED_BYTES) + _BOOKKEEPING_BYTES
        host, work = host + scratch_bytes + plan.host_bytes, plan.device_bytes
        if self.options.verify:
            check = self.handle.cached(plan_job, plan.shapes, Task.VERIFY)
            host, work = host + self.core.shadow.host_bytes(check), max(work, check.device_bytes)
        return Need.on(self.core.device, host, work)

    def admit_now(self, need: Need) -> bool:
        return self.core.admission.admit_now(self.ticket, need)

    def prepare(self, plan: JobPlan, inputs: dict[str, Slot], outputs: dict[str, Slot]) -> Job:
        """The job, whose first slices the engine may be offered before the rest has arrived."""
        self.record.rows = plan.rows
        return self._own(Job(self.handle, self.task, plan, inputs, outputs))

    def prepare_verification(self, served: Job) -> Job:
        return self._own(served.repeated_as(Task.VERIFY))

    def submit(self, job: Job) -> None:
        """All of the input has arrived, and the deadline starts to run."""
        if self.error is None:
            core = self.core
            self.timeout = min(self.options.timeout or math.inf, core.settings.request_timeout)
            self.deadline = time.monotonic() + self.timeout
            if self.deadline < core.next_deadline:
                core.wake_at(self.deadline)
            core.engine.offer(job, job.plan.rows)
            job.done.add_done_callback(self._end)

    def join(self, record: Record, values: memoryview, need: Need) -> bool:
        """Take on a request with the same plan and options, if its job has room and is waiting."""
        job, first, now = self.job, self.record, time.perf_counter()
        if not (
            job
            and job.is_open
            and (len(self.records) + 1) * first.rows <= job.plan.slice_rows
            and now - first.lap_started < _JOINING_SECONDS
            and self.core.admission.admit_now(self.ticket, need)
        ):
            return False
        job.joined.append(values)
        self.records.append(record)
        self.deadline = time.monotonic() + self.timeout
        record.model, record.revision, record.rows = first.model, first.revision, first.rows
        record.stages, record.lap_started = {"receive": now - record.started, "admit": 0.0}, now
        return True

    def cancel(self, error: ServiceError) -> None:
        self.error = self.error or error
        self._end(None)

    def finish(self) -> None:
        """The response has been sent. A share of those is then verified in the background."""
        job, shadow = self.job, self.core.shadow
        if shadow.rate and job and not self.error:
            for place, record in enumerate(self.records):
                if not record.error and (check := shadow.sample(job, record.id, place)):
                    self.ticket.in_use_until.append(check)

    def close(self) -> None:
        with self.ticket:
            self.core.in_flight.discard(self)
            self.on_end = None
            self._stop_job()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _own(self, job: Job) -> Job:
        self.job = job
        self.ticket.in_use_until.append(job.done)
        return job

    def _end(self, done: asyncio.Future[None] | None) -> None:
        on_end, self.on_end = self.on_end, None
        try:
            self._stop_job()
            if done and self.job:
                self.error = self.error or self.job.error
                seconds, now = self.job.seconds, time.perf_counter()
                launched = self.record.lap_started + seconds.get("queue", 0.0)
                for record in self.records:
                    waited, record.lap_started = launched - record.lap_started, now
                    record.stages |= seconds
                    if record is not self.record:  # it joined later
                        record.stages["queue"] = waited if waited > 0 else 0.0
        finally:
            if on_end:
                on_end()

    def _stop_job(self) -> None:
        self.deadline = math.inf
        if self.job and not self.job.done.done():
            self.core.engine.withdraw(self.job, self.error or Disconnected())
