"""A request's steps in order, with the waits between them: for memory, the body and the engine."""

import asyncio
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from ..engine.jobs import Job, JobPlan, input_sizes, is_quick_to_plan, output_sizes
from ..errors import Disconnected, Overloaded
from ..formats.dtypes import Described
from ..memory.admission import Need
from ..memory.slots import Slot, buffer_spans
from ..memory.threads import in_thread, offload
from ..repository.handle import ModelHandle
from ..telemetry.records import Record
from .core import Core
from .ranges import check_bounds, has_bounds
from .request import Request
from .shared_memory import SharedTarget
from .sources import Source

# Watching for a disconnect costs a task, which a request that ends sooner than this never pays.
_UNWATCHED_SECONDS = 0.01
_GOODBYE_SECONDS = 0.002

# The memory for writing these outputs. It may raise, to refuse them.
EncodingBytes = Callable[[Described], int]


class Peer(Protocol):
    """The client's side of a request."""

    async def until_disconnected(self) -> None: ...

    def excuse_delay(self) -> None:
        """The server has kept it waiting, which must not count as a slow upload."""


class Outcome(NamedTuple):
    outputs: dict[str, Slot]  # those that were picked, in the model's order
    verification: dict[str, Any] | None  # with None for each figure that is not finite


class AsyncRequest(Request):
    sources: Mapping[str, Source] = {}
    _has_waited = False

    def __init__(self, core: Core, handle: ModelHandle, record: Record, peer: Peer) -> None:
        super().__init__(core, handle, record)
        self._peer = peer

    async def run(
        self,
        sources: Mapping[str, Source],
        targets: Mapping[str, SharedTarget] | None = None,
        encoding_bytes: EncodingBytes | None = None,
    ) -> Outcome:
        """`sources` come in the order of the body.

        `targets` are for the outputs that go to shared memory, which is written when this returns.
        """
        self.sources, targets, picked = sources, targets or {}, self.picked_outputs()
        in_place = [sources[port.name].in_place for port in self.model.ports]
        in_place += [t.in_place if (t := targets.get(p.name)) else None for p in self.model.outputs]
        resident = all(slot and slot.on_device is not None for slot in in_place)
        plan = await self.plan_for(sources, resident)
        if any(in_place):
            plan = plan.in_place()
        scratch = sum([source.scratch_bytes for source in sources.values()])
        if encoding_bytes:
            described = zip(self.model.outputs, plan.output_shapes, strict=True)
            scratch += encoding_bytes(
                {port.name: (shape, port.dtype) for port, shape in described if port.name in picked}
            )

        job = self.prepare(plan, *await self._make_room(plan, in_place, scratch))
        await self._receive(job, sources)
        await self._execute(job)
        shadow, verification = self.core.shadow, None
        if self.options.verify:
            await self._execute(check := self.prepare_verification(job))
            verification = await shadow.conclude(check, self.record.id)
        elif any(in_place):  # which the client may overwrite as soon as it has its response
            self.job = None
            await shadow.sample_a_copy(job, self.record.id)
        for name, target in targets.items():
            await target.finish(job.outputs[name])
        return Outcome({name: job.outputs[name] for name in picked}, verification)

    async def plan_for(self, sources: Mapping[str, Source], resident: bool = False) -> JobPlan:
        shapes = tuple([sources[port.name].shape for port in self.model.ports])
        plan = functools.partial(self.plan, shapes, resident)
        return plan() if is_quick_to_plan(self.model, shapes) else await in_thread(plan)

    async def reserve(self, need: Need) -> None:
        """Hold `need` in all, after a wait in the queue if need be."""
        self.record.lap("receive")
        if (decision := self.core.admission.request(self.ticket, need)) is not None:
            self._has_waited = True
            if not await self._wait(decision, self.core.settings.queue_timeout):
                raise Overloaded("queue_timeout")
            if refusal := decision.result():
                raise refusal
            self._peer.excuse_delay()
        self.record.lap("admit")

    async def _make_room(
        self, plan: JobPlan, in_place: list[Slot | None], scratch_bytes: int
    ) -> tuple[dict[str, Slot], dict[str, Slot]]:
        """The inputs' and the outputs' slots. One buffer holds all that are not in place."""
        model = self.model
        sizes = input_sizes(model, plan.shapes) + output_sizes(model, plan.output_shapes)
        spans = buffer_spans([0 if slot else n for slot, n in zip(in_place, sizes, strict=True)])
        self.ticket.buffer_bytes = spans[-1].stop
        await self.reserve(self.need(plan, spans[-1].stop, scratch_bytes))
        buffer = await self.ticket.buffer()
        self.record.lap("admit")
        self._peer.excuse_delay()
        ports, shapes = model.ports + model.outputs, plan.shapes + plan.output_shapes
        slots = [
            (port.name, slot or Slot(shape, buffer[span], dtype=port.dtype))
            for port, shape, slot, span in zip(ports, shapes, in_place, spans, strict=True)
        ]
        return dict(slots[: len(model.ports)]), dict(slots[len(model.ports) :])

    async def _receive(self, job: Job, sources: Mapping[str, Source]) -> None:
        ports = self.model.ports
        is_checked = any(map(has_bounds, ports))
        # Slices run while later ones arrive, unless another input or a check must come first.
        overlaps = len(ports) == 1 and not is_checked and self.model.is_batched
        offer = functools.partial(self.core.engine.offer, job)
        for name, source in sources.items():
            await source.fill(job.inputs[name], job.plan.slice_rows if overlaps else None, offer)
        if is_checked:
            await offload(job.plan.input_bytes, functools.partial(check_bounds, ports, job.inputs))
        self.record.lap("receive")
        if self._has_waited:  # its client may have left, with the goodbye behind the body
            await self._watch_peer(asyncio.Future(), _GOODBYE_SECONDS)

    async def _execute(self, job: Job) -> None:
        if self.error is None:
            ended = asyncio.Future[None]()
            self.on_end = functools.partial(ended.set_result, None)
            self.submit(job)
            await self._wait(ended)
        if self.error:
            raise self.error

    async def _wait(self, future: asyncio.Future[Any], seconds: float | None = None) -> bool:
        """Say whether `future` finished in time. Raises if the client leaves first."""
        await asyncio.wait([future], timeout=min(seconds or math.inf, _UNWATCHED_SECONDS))
        if not future.done():
            await self._watch_peer(future, seconds and seconds - _UNWATCHED_SECONDS)
        return future.done()

    async def _watch_peer(self, future: asyncio.Future[Any], seconds: float | None) -> None:
        left = asyncio.create_task(self._peer.until_disconnected())
        try:
            await asyncio.wait([future, left], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if left.done():
                raise Disconnected
        finally:
            left.cancel()
