"""One run of a reference at one size, which tells its outputs' shapes and its memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fusedserve.checker.judge.arithmetic import converted
from fusedserve.checker.judge.oracle import Inputs
from fusedserve.checker.judge.outputs import tensors_in
from fusedserve.checker.report import brief
from fusedserve.models.base.reference import ShapeError, show
from fusedserve.models.signature import OutputPort, Shapes, named_outputs

from .memory_trace import Peaks, traced

_OTHER_VALUES = 4  # how much more memory other values may take, where shapes depend on values
_MOST_BRANCHES = 1000  # a loop that waits for a value would never end


class Trace(NamedTuple):
    output_shapes: Shapes
    inputs: int  # elements
    peaks: Peaks


class Tracer:
    """Its methods raise ShapeError if the model does not take the shapes."""

    def __init__(
        self,
        reference: nn.Module,
        to_arguments: Callable[[Inputs], Inputs],
        draw: Callable[[Shapes], Inputs],
        outputs: Sequence[OutputPort],
        device: torch.device,
    ) -> None:
        self._reference, self._to_arguments, self._draw = reference, to_arguments, draw
        self.outputs, self._device = outputs, device
        self._skeleton = converted(reference, lambda tensor: tensor.to("meta"))
        held = [*reference.parameters(), *reference.buffers()]
        for part in reference.modules():
            held += tensors_in(vars(part).values())
        self.weights = [tensor.numel() for tensor in {id(t): t for t in held}.values()]

    def without_values(self, shapes: Shapes) -> Trace:
        """On the meta device. A model that branches on a value, as on a mask, goes both ways."""
        peaks, found, errors = Peaks(), set(), []
        for answer in (False, True):
            branches = _Branches(answer)
            try:
                with torch.device("meta"), branches:
                    arguments = self._to_arguments(tuple(map(torch.empty, shapes)))
                    found.add(self._run(self._skeleton, arguments, peaks))
            except Exception as error:
                errors.append(brief(error))
            if not branches.taken:
                break
        if len(found) != 1:
            raise _refusal(shapes, errors[0] if errors else "its outputs' shapes depend on values.")
        return Trace(found.pop(), sum(map(math.prod, shapes)), peaks)

    def with_values(self, shapes: Shapes, known: Shapes | None = None) -> Trace:
        """The reference itself, on made-up values. With `known` output shapes it never raises."""
        peaks, inputs, found = Peaks(), sum(map(math.prod, shapes)), known
        try:
            found = self._run(self._reference, self._draw(shapes), peaks)
        except Exception as error:  # what it allocated until then is still known
            if known is None:
                raise _refusal(shapes, brief(error)) from None
        outputs = known or found or ()
        least = 4 * (inputs + sum(map(math.prod, outputs)))
        peaks.plain = _OTHER_VALUES * max(peaks.plain, least)
        peaks.exact = _OTHER_VALUES * max(peaks.exact, 2 * least)
        return Trace(outputs, inputs, peaks)

    def _run(self, module: nn.Module, arguments: Inputs, peaks: Peaks) -> Shapes:
        with torch.no_grad(), traced(self._device, arguments, peaks):
            outputs = named_outputs(module(*arguments))
        if list(outputs) != [port.name for port in self.outputs]:
            raise ValueError(f"its outputs would be {', '.join(outputs)}")
        for port, output in zip(self.outputs, outputs.values(), strict=True):
            if not output.numel():
                raise ValueError("the output would be empty")
            if port.batch_axis is not None and output.shape[port.batch_axis] != 1:
                raise ValueError("one sample would not give one row of the output")
        return tuple(tuple(output.shape) for output in outputs.values())


class _Branches(TorchDispatchMode):
    """Gives one answer to every `if tensor:`, which the meta device cannot answer."""

    def __init__(self, answer: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._answer, self.taken = answer, 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        asks = func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta
        if asks and args[0].dtype == torch.bool and self.taken < _MOST_BRANCHES:
            self.taken += 1
            return self._answer
        return func(*args, **(kwargs or {}))


def _refusal(shapes: Shapes, cause: str) -> ShapeError:
    given = " and ".join(map(show, shapes))
    return ShapeError(f"The model does not take the shape {given}: {cause}")
