"""Shadow verification: check a share of responses after they are sent, and act on a mismatch."""

import asyncio
import contextlib
import math
import random
from dataclasses import asdict
from typing import Any

from ..engine.allowance import TimeAllowance
from ..engine.engine import Engine
from ..engine.jobs import Job, JobPlan, Task
from ..memory.admission import Admission, Need, Ticket
from ..memory.threads import offload
from ..settings import Settings
from ..telemetry.logs import log
from ..telemetry.metrics import Metrics
from .case_store import CaseStore

_MOST_PENDING = 8
# While checks run for this share of the time, the median request never meets one.
_LEAST_TIME_SHARE = 0.04


class ShadowVerifier:
    """Belongs to the event loop."""

    def __init__(
        self, settings: Settings, metrics: Metrics, admission: Admission, engine: Engine
    ) -> None:
        self.rate, self._switches = settings.verify_rate, settings.on_mismatch == "reference"
        self._metrics, self._admission, self._engine = metrics, admission, engine
        self._store = None
        if settings.mismatch_dir:
            self._store = CaseStore(settings.mismatch_dir, settings.max_mismatch_bytes)
        self._pending: set[asyncio.Task[None]] = set()
        self._allowance = TimeAllowance(max(_LEAST_TIME_SHARE, self.rate))

    def host_bytes(self, check: JobPlan) -> int:
        """What a verification takes beyond the request's own buffer, with saving a mismatch."""
        return check.host_bytes + (check.input_bytes + check.output_bytes if self._store else 0)

    def sample(self, served: Job, request_id: str, place: int = 0) -> asyncio.Future[None] | None:
        """If a check starts, the job's slots must stay as they are until it is done."""
        if not self._wants(served):
            return None
        with contextlib.ExitStack() as unless_started:
            ticket = unless_started.enter_context(self._admission.ticket())
            if not (job := self._admit(ticket, served.only(place))):
                return None
            check = self._start(ticket, job, request_id)
            unless_started.pop_all()
            return check

    async def sample_a_copy(self, served: Job, request_id: str) -> None:
        """For tensors that will not stay as they are."""
        with contextlib.ExitStack() as unless_started:
            ticket = unless_started.enter_context(self._admission.ticket())
            if self._wants(served) and (job := self._admit(ticket, served)):
                await offload(job.plan.input_bytes + job.plan.output_bytes, job.copy_slots)
                self._start(ticket, job, request_id)
                unless_started.pop_all()

    async def conclude(self, job: Job, request_id: str) -> dict[str, Any]:
        """Count a comparison, sampled or asked for. Returns its figures, None if not finite."""
        handle, name, result = job.handle, job.handle.name, job.comparison
        assert result
        report = {key: v if math.isfinite(v) else None for key, v in asdict(result).items()}
        outcome = "passed" if result.passed and result.informative else "uninformative"
        if job.is_mismatch:
            outcome = "failed"
            if self._switches and not (handle.on_reference or handle.is_dropped):
                handle.on_reference = f"request {request_id} differed from the reference"
                self._metrics.on_reference.labels(name).set(1)
                log.error("%s is now served by its reference, until it is loaded again", name)
            fields = report | {"request_id": request_id, "model": name, "revision": handle.revision}
            if self._store and (path := await self._store.save(job, fields)):
                self._metrics.saved_cases.labels(name).inc()
                fields["case"] = str(path)
            log.error("The output differs from the reference", extra={"fields": fields})
        self._metrics.verifications.labels(name, outcome).inc()
        return report

    def _wants(self, served: Job) -> bool:
        """Random, because every hundredth request could always be the same client's."""
        return bool(self.rate) and served.task is Task.FUSED and random.random() < self.rate

    def _admit(self, ticket: Ticket, served: Job) -> Job | None:
        """The check of a job, with its memory reserved, unless there are better things to do."""
        job, admission = served.repeated_as(Task.SAMPLE), self._admission
        host = job.plan.input_bytes + job.plan.output_bytes + self.host_bytes(job.plan)
        need = Need.on(job.handle.model.device, host, job.plan.device_bytes)
        is_busy = self._engine.has_backlog or len(self._pending) >= _MOST_PENDING
        if is_busy or not self._allowance.has_time():
            reason = "busy"
        # Half of the memory is left for the requests that arrive meanwhile.
        elif not (admission.reserved + need + need).fits(admission.budget):
            reason = "memory"
        elif admission.admit_now(ticket, need):
            ticket.on_release.append(job.handle.lease())
            return job
        else:
            reason = "busy"
        self._metrics.skipped_verifications.labels(job.handle.name, reason).inc()
        return None

    def _start(self, ticket: Ticket, job: Job, request_id: str) -> asyncio.Future[None]:
        task = asyncio.create_task(self._check(ticket, job, request_id))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)
        task.add_done_callback(lambda _: ticket.close())
        return task

    async def _check(self, ticket: Ticket, job: Job, request_id: str) -> None:
        self._engine.offer(job, job.rows)
        ticket.in_use_until.append(job.done)
        await asyncio.shield(job.done)
        self._allowance.spend(job.seconds.get("verify", 0.0))
        if job.comparison and not job.error:
            await self.conclude(job, request_id)
        else:
            self._metrics.skipped_verifications.labels(job.handle.name, "error").inc()
