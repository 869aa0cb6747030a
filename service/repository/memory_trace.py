"""The peak memory of a module's run, from following each tensor from its birth to its death.

It works on the meta device, where nothing is allocated. What an operator takes internally cannot be
seen there, so each kind has an allowance.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fusedserve.checker.judge.outputs import tensors_in
from fusedserve.models.base.footprints import ROUNDING_BYTES, Convolution

_EXACT_BYTES = torch.float64.itemsize
# They read their operands where they lie.
_IN_PLACE_READERS = {"embedding", "index_select", "gather", "index", "cat", "clone", "_to_copy"}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
_GATE_COPIES = 16  # of a layer's output: oneDNN and cuDNN keep four gates and both states a step
_CUDNN_RECURRENT_BYTES = 18 * 2**20  # it takes 16 MiB for its products, whatever the sizes
_SCORES_PER_THREAD = 2**18  # in a CPU's fused attention


@dataclass
class Peaks:
    """In bytes."""

    plain: int = 0
    exact: int = 0  # in the comparison's arithmetic: float64, with noise on operands and results
    changed_weights: int = 0  # the copies that this makes of weights, whatever the batch


@contextlib.contextmanager
def traced(
    device: torch.device, arguments: Iterable[Any], peaks: Peaks | None = None
) -> Iterator[Peaks]:
    """Raises `peaks` to what the block would take on `device`, beyond `arguments` and weights."""
    ledger = _Ledger(device, arguments, peaks or Peaks())
    with _LibraryCalls(ledger), ledger:
        yield ledger.peaks


class _Ledger(TorchDispatchMode):
    def __init__(self, device: torch.device, arguments: Iterable[Any], peaks: Peaks) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.device, self.peaks = device, peaks
        self.is_fused = False  # inside a call that the device runs as one kernel
        self._plain = self._exact = 0
        self._activations = {id(x.untyped_storage()) for x in tensors_in(arguments)}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operands = [x for x in tensors_in([*args, *(kwargs or {}).values()]) if not x.is_sparse]
        known = {id(x.untyped_storage()) for x in operands}
        results = [y for y in tensors_in([result]) if not y.is_sparse]
        new = [y for y in results if id(y.untyped_storage()) not in known]
        if func.is_view and not new:
            return result
        for tensor in new:
            self._follow(tensor)
        activations = [x for x in operands if id(x.untyped_storage()) in self._activations]
        weights = [x for x in operands if id(x.untyped_storage()) not in self._activations]
        name = func.overloadpacket.__name__
        # The comparison copies the operands of a product, and every result, to add noise to them.
        exact = _EXACT_BYTES * _elements(activations + results)
        if name == "convolution":
            x, weight, _, _, padding, dilation, transposed, _, groups = args
            padding = [*padding] * ((x.dim() - 2) // len(padding))  # one may stand for all axes
            convolution = Convolution(
                x.shape, weight.shape, result.shape, padding, transposed, groups, max(dilation) > 1
            )
            plain = convolution.workspace_bytes(self.device, result.dtype)
            exact += convolution.workspace_bytes(self.device, torch.float64)
        elif name in _IN_PLACE_READERS:
            plain, weights = 0, []
        elif torch.Tag.pointwise in func.tags:  # a CPU converts operands to one type first
            mixed = len({x.dtype for x in operands}) > 1
            plain = _EXACT_BYTES * _elements(activations) if mixed else 0
        else:  # dense copies of the operands, and temporaries as large as the results
            plain = sum(x.nbytes for x in activations + results + new)
            exact += 2 * plain
        changed = ROUNDING_BYTES * _elements(weights)
        self.peaks.changed_weights = max(self.peaks.changed_weights, changed)
        self.allow(plain, exact)
        return result

    def allow(self, plain: int, exact: int) -> None:
        """For memory that is taken, and given back, within one operator."""
        if not self.is_fused:
            self.peaks.plain = max(self.peaks.plain, self._plain + plain)
        if not self.is_fused or self.device.type != "cpu":  # a GPU fuses nothing in float64
            self.peaks.exact = max(self.peaks.exact, self._exact + exact)

    def _follow(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if (key := id(storage)) in self._activations:
            return
        plain = exact = storage.nbytes()
        if tensor.is_floating_point():
            exact = plain // tensor.element_size() * _EXACT_BYTES
        self._activations.add(key)
        self._plain, self._exact = self._plain + plain, self._exact + exact
        weakref.finalize(storage, self._forget, key, plain, exact)

    def _forget(self, key: int, plain: int, exact: int) -> None:
        self._activations.discard(key)
        self._plain, self._exact = self._plain - plain, self._exact - exact


class _LibraryCalls(TorchFunctionMode):
    """The calls that the meta device breaks into steps, and a real one does not."""

    def __init__(self, ledger: _Ledger) -> None:
        super().__init__()
        self._ledger = ledger

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        ledger, kwargs = self._ledger, kwargs or {}
        operands = list(tensors_in([*args, *kwargs.values()]))
        is_attention = func is functional.scaled_dot_product_attention
        ledger.is_fused = is_fused = is_attention and _keeps_no_scores(operands, kwargs)
        result = func(*args, **kwargs)
        ledger.is_fused = False
        if is_fused:
            elements = 2 * _elements([*operands, result])
            if len(operands) > 3:  # a mask is made float, padded, and may be spread over the batch
                elements += 2 * operands[3].numel()
            scores = operands[0].shape[2] * operands[1].shape[2]
            threads = torch.get_num_threads() if ledger.device.type == "cpu" else 0
            blocks = 4 * min(scores, _SCORES_PER_THREAD) * threads
            ledger.allow(4 * elements + blocks, _EXACT_BYTES * elements + 2 * blocks)
        elif func in _RECURRENT:
            layers = len(result[1])
            elements = 3 * _elements(operands) + _GATE_COPIES * layers * result[0].numel()
            fixed = 0 if ledger.device.type == "cpu" else _CUDNN_RECURRENT_BYTES
            ledger.allow(4 * elements + fixed, _EXACT_BYTES * elements + fixed)
        return result


def _keeps_no_scores(operands: Sequence[Tensor], options: dict[str, Any]) -> bool:
    """Whether both a CPU and a GPU are sure to have a fused kernel for this attention."""
    query, key, value, *mask = operands
    same = all(
        x.dim() == 4 and x.stride(3) == 1 and x.shape[:2] == query.shape[:2]
        and x.shape[3] == query.shape[3]
        for x in (query, key, value)
    )  # fmt: skip
    is_plain = not options.get("dropout_p") and query.dtype != torch.float64
    is_dense = all(m.dim() in (2, 4) and m.stride(-1) == 1 for m in mask)
    return same and is_plain and is_dense and query.shape[3] % 8 == 0


def _elements(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
