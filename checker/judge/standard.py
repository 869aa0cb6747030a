"""What a model's outputs are held to, and how the exact output is worked out."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import nn

from fusedserve.models.base.precision import Precision
from fusedserve.models.base.reference import Reference
from fusedserve.models.base.spec import ModelSpec
from fusedserve.models.signature import OUTPUT, OutputPort

from .approximations import Approximation
from .arithmetic import LARGEST_FLOAT64_CPU_SAMPLE, copies
from .oracle import Inputs, Method
from .outputs import tensors_in
from .pieces import Cut, elements, rows_in_piece

_SLICE_INTERMEDIATES = 2**26  # the most in one slice of a built-in model's batch


@dataclass(frozen=True)
class Standard:
    precision: Precision
    batch_axis: int | None = None  # of the first output, if the reference's samples are independent
    is_built_in: bool = False
    outputs: tuple[OutputPort, ...] = ()  # none stands for a lone tensor
    approximations: tuple[Approximation, ...] = ()  # which the reference is then run with
    # The rest is known only to a check, from its study of the reference.
    cut: Cut | None = None
    growth: float = 1.0  # the reference's largest tensor over its inputs, in elements
    changes_inputs: bool = True
    exact_type: torch.dtype = torch.float64

    @classmethod
    def of(cls, spec: ModelSpec) -> Self:
        return cls(spec.precision, spec.output_batch_axis, is_built_in=True)

    @property
    def names(self) -> list[str]:
        return [port.name for port in self.outputs] or [OUTPUT]

    def for_one_run(self, inputs: Inputs) -> Inputs:
        """Copies, if the reference would change them."""
        return copies(inputs) if self.changes_inputs else inputs

    def work(self, inputs: Inputs) -> float:
        """The elements in the largest tensor of a run, about."""
        return self.growth * elements(inputs)

    def method(self, reference: nn.Module, inputs: Inputs, output: str | None = None) -> Method:
        if self.batch_axis is None:
            return Method(self.exact_type)
        if not self.is_built_in:
            rows = rows_in_piece(self.work(inputs) / len(next(tensors_in(inputs))))
            axis = next((p.batch_axis for p in self.outputs if p.name == output), self.batch_axis)
            return Method(self.exact_type, rows, axis or 0)
        assert isinstance(reference, Reference)
        return built_in_method(reference, inputs[0].shape, inputs[0].device, self.batch_axis)


def built_in_method(
    reference: Reference, shape: tuple[int, ...], device: torch.device, batch_axis: int
) -> Method:
    sample = math.prod(shape[1:])
    per_sample = sample + math.prod(reference.intermediate_shape(tuple(shape))[1:])
    too_large = device.type == "cpu" and sample > LARGEST_FLOAT64_CPU_SAMPLE
    rows = max(1, min(shape[0], _SLICE_INTERMEDIATES // per_sample))
    return Method(torch.float32 if too_large else torch.float64, rows, batch_axis)
