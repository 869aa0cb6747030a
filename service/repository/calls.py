"""How a request's tensors reach a user's model, and under which conditions it runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedserve.checker.cases.inputs import InputMaker
from fusedserve.checker.contract import Contract
from fusedserve.checker.judge.arithmetic import copies
from fusedserve.checker.judge.cudnn import cudnn_in_float32
from fusedserve.checker.judge.oracle import Inputs
from fusedserve.checker.subject.guard import (
    forbid_eager_fallback,
    require_plain,
    turn_tf32_products_off,
)
from fusedserve.models.signature import named_outputs

from .served import Outputs
from .turns import CANDIDATES

Forward = Callable[..., Any]


class Arguments:
    """From the tensors that travel to what `forward` takes: its own types, and its constants."""

    def __init__(self, maker: InputMaker) -> None:
        self._template = [x.dtype if isinstance(x, Tensor) else x for x in maker.stock[0]]
        self._positions = maker.positions

    def __call__(self, tensors: Inputs) -> Inputs:
        arguments = list(self._template)
        for position, tensor in zip(self._positions, tensors, strict=True):
            arguments[position] = tensor.to(self._template[position])
        return tuple(arguments)


class Call:
    """Takes tensors and gives them as they travel."""

    def __init__(self, forward: Forward, to_arguments: Arguments, contract: Contract) -> None:
        self._forward, self._to_arguments = forward, to_arguments
        self._changes_inputs = contract.changes_inputs
        self._types = {port.name: getattr(torch, port.dtype) for port in contract.outputs}

    def __call__(self, *tensors: Tensor) -> Outputs:
        arguments = self._to_arguments(tensors)
        outputs = named_outputs(
            self._forward(*(copies(arguments) if self._changes_inputs else arguments))
        )
        for output in outputs.values():
            require_plain(output, "a request")
        # As in the check, a candidate's outputs count by their order unless it names them alike.
        same_names = outputs.keys() == self._types.keys()
        values = map(outputs.__getitem__, self._types) if same_names else outputs.values()
        return tuple(y.to(dtype) for y, dtype in zip(values, self._types.values(), strict=True))


class AsChecked:
    """Runs a model as the check did: one call at a time, and on the default stream.

    It may keep scratch memory of its own, and many kernels ignore PyTorch's current stream.
    """

    def __init__(self, call: Call, device: torch.device, is_strict: bool) -> None:
        self._call, self._device, self._is_strict = call, device, is_strict

    def __call__(self, *tensors: Tensor) -> Outputs:
        with CANDIDATES:
            return self.out_of_turn(*tensors)

    def out_of_turn(self, *tensors: Tensor) -> Outputs:
        """Before it serves, when a call may compile for a minute that others should not wait."""
        forbid_eager_fallback()
        try:
            with cudnn_in_float32(self._is_strict):
                if self._device.type != "cuda" or torch.cuda.is_current_stream_capturing():
                    return self._call(*tensors)
                return self._on_gpu(tensors)
        finally:
            turn_tf32_products_off()  # the setting is shared with every other model

    def _on_gpu(self, tensors: Inputs) -> Outputs:
        caller = torch.cuda.current_stream(self._device)
        default = torch.cuda.default_stream(self._device)
        default.wait_stream(caller)
        try:
            with torch.cuda.stream(default):
                outputs = self._call(*tensors)
        finally:
            default.synchronize()
        for output in outputs:
            if output.is_cuda:
                output.record_stream(caller)
        return outputs
