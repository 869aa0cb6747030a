"""A model's call at one size as a graph: its capture, its test, and the tensors in and out.

A staged graph serves a batch of small jobs. It copies in from one pinned buffer, runs the kernels
and copies out to another, all in one launch. A direct graph serves larger jobs of one shape, and
is given their own pinned memory by copies before and after it.
"""

import ctypes
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedserve.models.signature import Shapes

from ...memory.slots import Slot, buffer_spans
from ...repository.served import LoadedModel, Outputs
from ..batches import Staging
from ..jobs import Job, JobPlan, input_sizes, output_sizes
from .stream import GraphStream

# Of the change that another input makes. Atomic additions may round in another order.
_REPLAY_TOLERANCE = 1e-3


class NotReplayable(Exception):
    pass


class Graph:
    """It keeps no model alive, so it may only be launched for a job that leases its own."""

    seconds = 0.001  # that its last launch took, or a guess before the first

    def __init__(
        self, model: LoadedModel, plan: JobPlan, stream: GraphStream, staging: Staging | None
    ) -> None:
        """Captures. No other graph may run meanwhile."""
        self.rows, self.staging, self._stream = plan.rows, staging, stream
        self._plan, self._ports = plan, model.outputs
        self._input_spans = buffer_spans(input_sizes(model, plan.shapes))
        self._output_spans = buffer_spans(output_sizes(model, plan.output_shapes))
        # Staged rows leave one after another, wherever an output has its batch axis.
        self._moved_axes = [(port.batch_axis or 0) if staging else 0 for port in model.outputs]
        with stream.in_pool():
            inputs = [
                torch.empty(shape, dtype=getattr(torch, port.dtype), device=stream.device)
                for shape, port in zip(plan.shapes, model.ports, strict=True)
            ]
            self._inputs = [x.data_ptr() for x in inputs]
            self._executable = stream.record(lambda: self._enqueue(model, inputs))
        self._kept = model.held_tensors()

    def stage(self, jobs: Sequence[Job]) -> None:
        assert self.staging
        self.staging.put(jobs, self._plan.shapes, self._input_spans)

    def unstage(self, jobs: Sequence[Job]) -> None:
        assert self.staging
        self.staging.take(jobs, self._plan.output_shapes, self._output_spans)

    def launch(self) -> None:
        self._stream.launch(self._executable)

    def copy_in(self, jobs: Sequence[Job]) -> None:
        for place, job in enumerate(jobs):
            for first, slot in zip(self._inputs, job.inputs.values(), strict=True):
                size = len(slot.memory)
                self._stream.copy(first + place * size, _address(slot.memory), size)

    def copy_out(self, jobs: Sequence[Job]) -> None:
        for place, job in enumerate(jobs):
            for first, slot in zip(self._outputs, job.outputs.values(), strict=True):
                size = len(slot.memory)
                self._stream.copy(_address(slot.memory), first + place * size, size)

    def replay_on(self, inputs: Sequence[Tensor]) -> Outputs:
        """Slowly, for a test: all tensors are on the CPU."""
        stream, staging, outputs = self._stream, self.staging, []
        for x, target, span in zip(inputs, self._inputs, self._input_spans, strict=True):
            if staging:
                staging.forget()
                staging.tensors[0, span] = x.flatten().view(torch.uint8)
            else:
                stream.copy(target, x.data_ptr(), x.nbytes)
        self.launch()
        stream.synchronize()
        for index, (port, shape) in enumerate(
            zip(self._ports, self._plan.output_shapes, strict=True)
        ):
            axis, span = self._moved_axes[index], self._output_spans[index]
            memory = memoryview(bytearray(span.stop - span.start))
            if staging:
                memory[:] = staging.outputs[span]
            else:
                stream.copy(_address(memory), self._outputs[index], len(memory))
                stream.synchronize()
            by_row = (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :])
            outputs.append(Slot(by_row, memory, dtype=port.dtype).tensor().movedim(0, axis))
        return tuple(outputs)

    def _enqueue(self, model: LoadedModel, inputs: list[Tensor]) -> None:
        copy, staging = self._stream.copy, self.staging
        if staging:
            for x, span in zip(inputs, self._input_spans, strict=True):
                source = staging.tensors[0].data_ptr() + span.start
                copy(x.data_ptr(), source, x.nbytes, recording=True)
        outputs = model.run_fused(*inputs)
        is_elsewhere = any(y.device != self._stream.device for y in outputs)
        if is_elsewhere or tuple(y.shape for y in outputs) != self._plan.output_shapes:
            raise NotReplayable("its output is not on the GPU, or has another shape")
        # All are held at once, or a later one could be given an earlier one's memory.
        moved = [
            y.movedim(a, 0).contiguous() for y, a in zip(outputs, self._moved_axes, strict=True)
        ]
        self._outputs = [y.data_ptr() for y in moved]
        if staging:
            for y, span in zip(moved, self._output_spans, strict=True):
                target = staging.tensors[1].data_ptr() + span.start
                copy(target, y.data_ptr(), y.nbytes, recording=True)


class ReplayTest:
    """Plain calls on inputs that no capture has seen. They also compile what that size needs."""

    def __init__(self, model: LoadedModel, shapes: Shapes) -> None:
        self._inputs = [_fresh_inputs(model, shapes, seed) for seed in (1, 2)]
        self._outputs = [
            [y.cpu() for y in model.run_fused(*(x.to(model.device, copy=True) for x in inputs))]
            for inputs in self._inputs
        ]

    def require_same(self, graph: Graph) -> None:
        changes = [
            float((first.double() - second.double()).nan_to_num(0, 0, 0).abs().max())
            for first, second in zip(*self._outputs, strict=True)
        ]
        for inputs, outputs in zip(self._inputs, self._outputs, strict=True):
            for got, want, change in zip(graph.replay_on(inputs), outputs, changes, strict=True):
                most = _REPLAY_TOLERANCE * change * want.is_floating_point()
                # In a half type, another order of additions can move a value by one whole step.
                step = torch.finfo(want.dtype).eps if want.itemsize == 2 else 0
                if not torch.allclose(got, want, rtol=step, atol=most, equal_nan=True):
                    raise NotReplayable("a replay differs from a plain call")


def _fresh_inputs(model: LoadedModel, shapes: Shapes, seed: int) -> list[Tensor]:
    """Floats are drawn from the example's. Indices and masks keep their order within a sample."""
    generator, inputs = torch.Generator().manual_seed(seed), []
    for x, shape in zip(model.example(), shapes, strict=True):
        if x.is_floating_point():
            x = x.flatten()[torch.randint(x.numel(), (math.prod(shape),), generator=generator)]
        else:
            for axis, size in enumerate(shape):
                first = seed if axis == 0 and model.is_batched else 0
                x = x.index_select(axis, torch.arange(first, first + size) % x.shape[axis])
        inputs.append(x.reshape(shape))
    return inputs


def _address(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
