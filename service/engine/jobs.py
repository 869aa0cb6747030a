"""What the engine is given: tensors in place, and a plan for running them."""

import asyncio
import contextlib
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fusedserve.checker.judge.comparison import Comparison
from fusedserve.models.base.reference import ShapeError
from fusedserve.models.signature import BATCH, Shapes

from ..errors import ServiceError, Unprocessable
from ..formats.dtypes import tensor_bytes
from ..memory.pool import SMALLEST_POOLED
from ..memory.slots import ALIGNMENT, Slot
from ..repository.handle import ModelHandle
from ..repository.served import LoadedModel
from .padding import Reach, reach_of

# About a millisecond over PCIe: what a small request may have to wait for each large one.
SLICE_BYTES = 64 * 2**20
# The same millisecond, for bytes that never leave the GPU.
_DEVICE_SLICE_BYTES = 2 * 2**30
# Of the reference's memory in one step of a verification: about a second of work, at most.
_VERIFY_SLICE_BYTES = {"cuda": 8 * 2**30, "cpu": SLICE_BYTES}
STAGING_BYTES = 4 * 2**20
FUSED_GPU_WORKERS = 2
# Past this many bytes in and out, a worker's overheads no longer show.
LARGEST_REPLAYED = 16 * 2**20


class Task(enum.Enum):
    FUSED = enum.auto()
    REFERENCE = enum.auto()
    VERIFY = enum.auto()  # compare outputs that are already there, and time both models
    SAMPLE = enum.auto()  # only compare them
    CHORE = enum.auto()

    @property
    def compares(self) -> bool:
        return self is Task.VERIFY or self is Task.SAMPLE


@dataclass(frozen=True, slots=True)
class JobPlan:
    shapes: Shapes
    output_shapes: Shapes
    input_bytes: int
    output_bytes: int
    rows: int  # 1 where the samples must stay together, however many they are
    family: Shapes  # of one sample: what all the jobs of a batch have in common
    slice_rows: int
    staged: bool  # small enough to travel through a worker's own pinned buffer
    device_bytes: int
    host_bytes: int = 0  # beyond the request's own buffer
    replayable: bool = False  # small enough for a graph
    staged_rows: int = 0  # the most that a staged graph takes at once; 0 if it is too large for one
    reach: Reach | None = None  # if it may be padded, to share a batch with longer ones

    def in_place(self) -> "JobPlan":
        """For tensors that are not in the request's own buffer."""
        return replace(self, staged=False, replayable=False)


def plan_job(model: LoadedModel, shapes: Shapes, task: Task, resident: bool = False) -> JobPlan:
    """`resident` says that the inputs and the outputs are already on the GPU."""
    try:
        plan = _plan(model, shapes, task, resident, None)
    except ShapeError as error:
        raise Unprocessable(str(error)) from None
    if task is Task.FUSED and (reach := reach_of(model, shapes)):
        with contextlib.suppress(ShapeError):
            model.output_shapes(reach.bucket_shapes)
            padded = _plan(model, shapes, task, resident, reach)
            if padded.rows < padded.slice_rows:  # or no other would fit beside it
                return padded
    return plan


def is_quick_to_plan(model: LoadedModel, shapes: Shapes) -> bool:
    try:
        if not model.is_quick_to_size(shapes):
            return False
    except ShapeError as error:
        raise Unprocessable(str(error)) from None
    reach = reach_of(model, shapes)
    return not reach or all(map(model.is_quick_to_size, (reach.bucket_shapes, reach.widest_shapes)))


def input_sizes(model: LoadedModel, shapes: Shapes) -> list[int]:
    return [tensor_bytes(s, port.dtype) for s, port in zip(shapes, model.ports, strict=True)]


def output_sizes(model: LoadedModel, shapes: Shapes) -> list[int]:
    return [tensor_bytes(s, port.dtype) for s, port in zip(shapes, model.outputs, strict=True)]


def _plan(
    model: LoadedModel, shapes: Shapes, task: Task, resident: bool, reach: Reach | None
) -> JobPlan:
    output_shapes, batched = model.output_shapes(shapes), model.is_batched
    input_bytes = sum(input_sizes(model, shapes))
    output_bytes = sum(output_sizes(model, output_shapes))
    rows = shapes[0][0] if batched else 1
    sample = family = tuple((1, *shape[1:]) for shape in shapes) if batched else shapes
    row_input, row_output = input_bytes // rows, output_bytes // rows
    if reach:  # its rows may take as much memory as the longest that they can run beside
        sample, family = reach.widest_shapes, reach.family
        row_input = sum(input_sizes(model, sample))
        row_output = sum(output_sizes(model, model.output_shapes(sample)))
    sizes = (shapes, output_shapes, input_bytes, output_bytes, rows, family)
    moved, on_gpu = row_input + row_output, model.device.type == "cuda"
    scratch = model.scratch_bytes(sample, of_reference=task is Task.REFERENCE)
    # Values that lie apart in an output are gathered first, on the device and again on the host.
    is_scattered = reach or any(port.batch_axis for port in model.outputs)
    gathered = row_output if is_scattered and on_gpu else 0
    if task.compares:
        work = moved + model.scratch_bytes(sample, of_reference=True)
        step = max(1, min(rows, _VERIFY_SLICE_BYTES[model.device.type] // work))
        sliced = tuple((step, *shape[1:]) for shape in shapes) if batched else shapes
        device_bytes = step * (moved + scratch + row_output) + model.comparison_bytes(sliced)
        return JobPlan(*sizes, step, False, device_bytes, step * gathered * (step < rows))
    is_small = input_bytes + output_bytes < SMALLEST_POOLED
    replayable = task is Task.FUSED and input_bytes + output_bytes <= LARGEST_REPLAYED
    staging_bytes = STAGING_BYTES - ALIGNMENT * (max(len(shapes), len(output_shapes)) - 1)
    staged_rows = max(0, staging_bytes) // max(row_input, row_output) * is_small
    if not batched:
        return JobPlan(*sizes, 1, False, moved + scratch, 0, replayable, min(1, staged_rows))

    if on_gpu:
        most = _DEVICE_SLICE_BYTES // (moved + scratch)
        slice_rows = max(1, most if resident else min(most, SLICE_BYTES // moved))
    else:
        slice_rows = max(1, SLICE_BYTES // (moved + scratch))
    slice_rows = min(slice_rows, model.largest_sizes.get(BATCH, slice_rows))
    staged_rows = min(slice_rows, staged_rows)
    if staged := bool(staged_rows) and not resident:
        slice_rows = staged_rows
    if not on_gpu and rows >= slice_rows:  # no batch will copy it, so the model reads it in place
        moved = row_output
    at_once = min(rows, slice_rows * (FUSED_GPU_WORKERS if on_gpu else 1))
    device_bytes = at_once * (moved + max(scratch, gathered))
    host_bytes = at_once * gathered * (rows > slice_rows)
    replayable = replayable and rows <= slice_rows
    return JobPlan(
        *sizes, slice_rows, staged, device_bytes, host_bytes, replayable, staged_rows, reach
    )


@dataclass(eq=False, slots=True)
class Job:
    """While a staged job waits for a graph, more requests with the same plan may join it.

    Its `inputs` are then the first one's, and each output's memory has a tensor for each in turn.
    """

    handle: ModelHandle  # which its owner leases until it is done
    task: Task
    plan: JobPlan
    inputs: dict[str, Slot]  # in the order of the model's ports
    outputs: dict[str, Slot]
    # Set, never failed, once no worker will touch the slots again.
    done: asyncio.Future[None] = field(default_factory=asyncio.Future)
    error: ServiceError | None = None
    comparison: Comparison | None = None
    is_mismatch: bool = False  # whether that failed, in a way that the model was not allowed
    seconds: dict[str, float] = field(default_factory=dict)
    chore: Callable[[], None] | None = None  # run instead of the model

    is_open: bool = False  # to those that would join
    joined: list[memoryview] = field(default_factory=list)  # all the inputs of each
    joined_spans: Sequence[slice] = ()  # where each input lies in those
    failures: dict[int, ServiceError] = field(default_factory=dict)  # of single requests, by place

    # The queue's own bookkeeping.
    ready_rows: int = 0
    taken_rows: int = 0
    running: int = 0
    ready_since: float | None = None  # while it is in the queue

    @classmethod
    def for_chore(cls, handle: ModelHandle, plan: JobPlan, chore: Callable[[], None]) -> "Job":
        return cls(handle, Task.CHORE, replace(plan, rows=1, staged=False), {}, {}, chore=chore)

    @property
    def requests(self) -> int:
        return 1 + len(self.joined)

    @property
    def rows(self) -> int:
        return self.plan.rows * (1 + len(self.joined))

    @property
    def kind(self) -> tuple[object, ...]:
        """Jobs of one kind can share a batch."""
        return self.handle, self.task, self.plan.staged, self.plan.family

    def seal(self) -> None:
        """No more may join."""
        if self.is_open and self.joined:
            for slot in self.outputs.values():
                slot.memory = np.empty(self.requests * len(slot.memory), np.uint8).data
        self.is_open = False

    def only(self, place: int) -> "Job":
        """One request's part of a sealed job, in the same memory."""
        if not self.joined:
            return self
        inputs, outputs = self.inputs.copy(), {}
        if place:
            for (name, slot), span in zip(self.inputs.items(), self.joined_spans, strict=True):
                inputs[name] = Slot(slot.shape, self.joined[place - 1][span], dtype=slot.dtype)
        for name, slot in self.outputs.items():
            size = len(slot.memory) // self.requests
            outputs[name] = Slot(slot.shape, slot.memory[place * size :][:size], dtype=slot.dtype)
        return Job(self.handle, self.task, self.plan, inputs, outputs, self.done)

    def copy_slots(self) -> None:
        self.inputs = {name: slot.copy() for name, slot in self.inputs.items()}
        self.outputs = {name: slot.copy() for name, slot in self.outputs.items()}

    def repeated_as(self, task: Task) -> "Job":
        plan = self.handle.cached(plan_job, self.plan.shapes, task)
        return Job(self.handle, task, plan, self.inputs, self.outputs)


class Piece(NamedTuple):
    job: Job
    start: int
    rows: int
