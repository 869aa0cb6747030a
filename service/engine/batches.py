"""Several jobs as one batch: which can join, and their tensors' way into and out of it."""

from collections.abc import Sequence
from operator import itemgetter, le

import numpy as np
import torch

from fusedserve.models.base.reference import Shape
from fusedserve.models.signature import Shapes

from ..formats.dtypes import array_in, stored_value
from .jobs import STAGING_BYTES, Job
from .padding import Reach


def join(jobs: Sequence[Job], room: int) -> tuple[list[Job], Reach | None]:
    """Those that share a batch of `room` rows with the first, and the reach of the longest."""
    first, longest = jobs[0], jobs[0].plan.reach
    most, members, room = longest.most if longest else (), [first], room - first.rows
    for job in jobs[1:]:
        if job.rows > room:
            continue
        if longest and (reach := job.plan.reach):
            short, long = sorted((reach, longest))
            limit = tuple(map(min, most, reach.most))
            if not (within(short.bucket, long.bucket) and within(long.bucket, limit)):
                continue
            longest, most = long, limit
        members.append(job)
        room -= job.rows
    return members, longest


def corner(shape: Shape) -> tuple[slice, ...]:
    """The part of a padded tensor that is not padding."""
    return tuple(map(slice, shape))


class Staging:
    """Two pinned buffers, through which a batch of small jobs travels in one copy each way.

    Plain memory copies keep the GIL, which each torch call would hand to another thread. The rows
    of an output lie one after another, wherever the model has its batch axis.
    """

    def __init__(self, device: torch.device) -> None:
        is_pinned = device.type == "cuda"
        self.tensors = torch.empty((2, STAGING_BYTES), dtype=torch.uint8, pin_memory=is_pinned)
        self.inputs, self.outputs = (row.data for row in self.tensors.numpy())
        self.forget()

    def forget(self) -> None:
        """Something other than `put` has written to the inputs."""
        self._last_kind: object = None
        self._valid_bytes = 0

    def put(self, jobs: Sequence[Job], shapes: Shapes, spans: Sequence[slice]) -> None:
        """The jobs' inputs, as a batch of these shapes. Spare rows get some request's values."""
        handle, model = jobs[0].handle, jobs[0].handle.model
        # A lone input's rows stay where they were, so earlier batches have filled the spare ones.
        kind = (handle, shapes[0][1:]) if len(shapes) == 1 and model.is_batched else None
        valid_bytes = self._valid_bytes if kind and kind == self._last_kind else 0
        self._last_kind = None
        for index, port in enumerate(model.ports):
            shape, buffer, end = shapes[index], self.inputs[spans[index]], 0
            row_bytes, is_filled = len(buffer) // (shape[0] if model.is_batched else 1), False
            for job in jobs:
                slot = job.inputs[port.name]
                parts, size = [slot.memory], len(slot.memory)
                if job.joined:
                    parts += map(itemgetter(job.joined_spans[index]), job.joined)
                if slot.shape[1:] == shape[1:]:
                    for part in parts:
                        buffer[end : (end := end + size)] = part
                    continue
                if not is_filled:
                    assert model.padding
                    rest = array_in(buffer, shape, port.dtype)[end // row_bytes :]
                    rest.fill(stored_value(model.padding.values[port.name], port.dtype))
                    is_filled = True
                rows = slot.shape[0]
                for part in parts:
                    memory = buffer[end : (end := end + rows * row_bytes)]
                    if rows == 1 and slot.shape[2:] == shape[2:]:  # its padding is all at the end
                        memory[:size] = part
                    else:
                        padded = array_in(memory, (rows, *shape[1:]), port.dtype)
                        padded[corner(slot.shape)] = array_in(part, slot.shape, port.dtype)
            if (end := max(end, valid_bytes)) < len(buffer):
                # What another model left here may be no valid index.
                by_row = np.frombuffer(buffer, np.uint8).reshape(-1, row_bytes)
                by_row[end // row_bytes :] = by_row[0]
        self._last_kind, self._valid_bytes = kind, max(valid_bytes, spans[0].stop)

    def take(self, jobs: Sequence[Job], shapes: Shapes, spans: Sequence[slice]) -> None:
        """Each job's part of the batch's outputs, which the model gave in these shapes."""
        for index, port in enumerate(jobs[0].handle.model.outputs):
            shape, buffer, end, axis = shapes[index], self.outputs[spans[index]], 0, port.batch_axis
            for job in jobs:
                slot, rows = job.outputs[port.name], job.plan.rows
                if axis is None:
                    slot.memory[:] = buffer
                    continue
                memory = buffer[end : (end := end + job.rows * len(buffer) // shape[axis])]
                if len(memory) == len(slot.memory) and (rows == 1 or axis == 0):
                    slot.memory[:] = memory
                else:
                    by_row = (job.requests, rows, *shape[:axis], *shape[axis + 1 :])
                    target = array_in(slot.memory, (job.requests, *slot.shape), slot.dtype)
                    target = np.moveaxis(target, 1 + axis, 1) if axis else target
                    target[...] = array_in(memory, by_row, slot.dtype)[corner(target.shape)]


def within(sizes: Sequence[int], limits: Sequence[int]) -> bool:
    return all(map(le, sizes, limits))
