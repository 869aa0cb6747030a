"""Run any module in another arithmetic: wider, rounded like a narrower type, or with noise."""

import copy
import math
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedserve.models.base.precision import STORAGE_TYPES, ULP, Level, derived_precision

from .long_products import LONG_PRODUCTS
from .outputs import tensors_in
from .pieces import is_large_matrix, rows_in_piece
from .ranges import within_range
from .selection import SELECTIONS, Selector, operation_name

Change = Callable[[Tensor], Tensor]

# PyTorch's float64 convolutions on a CPU unfold a sample to a hundred times its size.
LARGEST_FLOAT64_CPU_SAMPLE = 2**18
FLOAT32_BITS = (torch.int32, torch.uint32)

_CONVOLUTIONS = {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_TF32_BY_DEFAULT = _CONVOLUTIONS | _RECURRENT | {"convolution"}  # cuDNN
_WITH_SEVERAL_RESULTS = _RECURRENT | {"multi_head_attention_forward"}
_PRODUCTS = {
    "linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm",
    "addbmm", "baddbmm", "addmv", "einsum", "tensordot", "scaled_dot_product_attention",
    "multi_head_attention_forward",
}  # fmt: skip
_LAYERS = _CONVOLUTIONS | {"linear"}
CONTRACTIONS = {"linear", "matmul", "__matmul__", "mm", "bmm", "mv"}  # of their first's last axis
# The argument that is added to the product, and may be a mask.
_ADDENDS = {"addmm": 0, "addbmm": 0, "baddbmm": 0, "addmv": 0, "scaled_dot_product_attention": 3}
_SUMS = {
    "sum", "nansum", "mean", "nanmean", "cumsum", "var", "std", "var_mean", "std_mean", "norm",
    "linalg_norm", "linalg_vector_norm", "normalize", "layer_norm", "group_norm", "instance_norm",
    "batch_norm", "logsumexp", "dot", "cosine_similarity", "cdist", "interpolate",
    *(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_") for rank in (1, 2, 3)),
}  # fmt: skip
_EXACT = {"max", "min", "amax", "amin", "maximum", "minimum", "abs", "clone", "gather", "flip"}
# PyTorch's attention is one call, but a kernel also truncates the operands inside it: the softmax's
# output and, in the whole layer, the values and the heads' output.
_INNER_OPERANDS = {"scaled_dot_product_attention": 1, "multi_head_attention_forward": 3}
_KEPT_BY_TRUNCATION = 1 - 2.0**-11 * 0.72  # of a value, on average
_EXACT_ON_WHOLES = {"sum", "nansum", "cumsum", *CONTRACTIONS}
_LAST_WHOLE = 2.81  # over a type's noise: 255 for bfloat16, and 2007 for float16

# cuDNN says so of the widened weights, which are no concern of the model's author.
warnings.filterwarnings("ignore", "RNN module weights are not part of single", module=__name__)


class ResultChange(NamedTuple):
    change: Callable[[Tensor, float], Tensor]  # given the share by which the result may be off
    noise: float  # that share, after a single rounding
    before_bias: Change | None = None  # of a layer's product


@dataclass(eq=False)
class Arithmetic(TorchFunctionMode):
    """Keeps results in `dtype`, and changes the operands of convolutions and of other products."""

    dtype: torch.dtype
    convolution: Change | None
    product: Change | None
    result: ResultChange | None
    summand: Change | None
    selector: Selector | None
    reads_bits: bool = False  # it has seen floats viewed as integers
    convolves: bool = False  # it has seen an operation in which cuDNN may use TF32
    has_long_products: bool = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name == "linear" and len(args) > 1 and is_large_matrix(args[1]):
            return self._linear_in_pieces(func, *args, **kwargs)
        if name == "view" and (dtype := viewed_as(args, kwargs)):
            args, kwargs = self._as_float32_bits(args[0], dtype), {}
        if not (name.endswith("_") and name not in _PRODUCTS) and "out" not in kwargs:
            args, kwargs = self._of_one_type(args, kwargs)
        self.convolves |= name in _TF32_BY_DEFAULT
        self.has_long_products |= name in LONG_PRODUCTS
        change = self.convolution if name in _TF32_BY_DEFAULT else None
        change = self.product if name in _PRODUCTS else change
        counts = self.summand and name in _EXACT_ON_WHOLES and _are_small_wholes(args)
        if change and not counts:
            changed = map_floats(args, lambda value: change(value) if value.dim() > 1 else value)
            args = [args[i] if i == _ADDENDS.get(name) else new for i, new in enumerate(changed)]
        elif self.summand and name in _SUMS and not counts:
            args = (*map_floats(args[:1], self.summand), *args[1:])
        args = within_range(name, args, kwargs)
        if name in _CONVOLUTIONS and args and _unfolds_too_far(args[0]):
            args = map_floats(args, Tensor.float)
            kwargs = dict(zip(kwargs, map_floats([*kwargs.values()], Tensor.float), strict=True))
        selector = self.selector if name in SELECTIONS else None
        result = selector(func, args, kwargs) if selector else func(*args, **kwargs)
        if self.product is truncate_to_tf32 and name in _INNER_OPERANDS:
            output = next(tensors_in([result]))
            output.mul_(_KEPT_BY_TRUNCATION ** _INNER_OPERANDS[name])
        if (after := self.result) and name in _WITH_SEVERAL_RESULTS and type(result) is tuple:
            return map_floats(result, lambda y: after.change(y, after.noise))
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        result = result.to(self.dtype)
        if self.result and self.result.before_bias and name in _LAYERS:
            result = _changed_before_bias(self.result.before_bias, result, *args, **kwargs)
        rounds = self.result and name not in _EXACT
        sources = list(tensors_in([*args, *kwargs.values()])) if rounds else []
        # A view, or the result of an in-place operation, must stay the memory that it is.
        if self.result and sources and not any(_shares_memory(result, s) for s in sources):
            terms = sources[0].numel() // max(result.numel(), 1)
            if name in CONTRACTIONS and sources[0].dim():
                terms = max(terms, sources[0].shape[-1])
            if not _holds_exact_wholes(result, noise := self.result.noise):
                # Adding the terms one after another is the least accurate order that is right.
                return self.result.change(result, max(noise, ULP * math.sqrt(terms)))
        return result

    def _linear_in_pieces(
        self, func: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """So that no float64 copy of a large weight, nor any rounded one, exists whole."""
        rows = rows_in_piece(weight.shape[1])
        parts = (
            (x, weight[start : start + rows], None if bias is None else bias[start : start + rows])
            for start in range(0, len(weight), rows)
        )
        return torch.cat([self.__torch_function__(func, (), part) for part in parts], -1)

    def _as_float32_bits(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, torch.dtype]:
        if x.is_floating_point() and dtype in FLOAT32_BITS:
            self.reads_bits = True
            return x.float(), dtype
        is_back = self.reads_bits and x.dtype in FLOAT32_BITS and dtype == self.dtype
        return x, torch.float32 if is_back else dtype  # as in bits.view(x.dtype)

    def _of_one_type(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """A copy of a model does not reach the tensors in its lambdas' closures, or in globals."""
        operands = tensors_in([*args, *kwargs.values()])
        if len({x.dtype for x in operands if x.is_floating_point()}) < 2:
            return args, kwargs
        values = map_floats([*args, *kwargs.values()], lambda x: x.to(self.dtype))
        return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))


def viewed_as(args: Sequence[Any], kwargs: dict[str, Any]) -> torch.dtype | None:
    """Of a call of `view`. None if it changes the shape."""
    return next((x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype)), None)


def map_floats(values: Iterable[Any], change: Change) -> tuple[Any, ...]:
    def one(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(one, value))
        return change(value) if isinstance(value, Tensor) and value.is_floating_point() else value

    return tuple(map(one, values))


def copies(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(value.clone() if isinstance(value, Tensor) else value for value in values)


def converted(module: nn.Module, change: Change) -> nn.Module:
    """A copy with every tensor changed. The original is untouched, so it can go on serving."""
    memo: dict[int, Any] = {}
    for part in module.modules():
        members = [*vars(part).values(), *part.parameters(False), *part.buffers(False)]
        memo |= {id(value): value for value in members if isinstance(value, types.ModuleType)}
        for tensor in tensors_in(members):
            if id(tensor) not in memo:
                new = change(tensor.detach())
                is_parameter = isinstance(tensor, nn.Parameter)
                memo[id(tensor)] = nn.Parameter(new, requires_grad=False) if is_parameter else new
    return copy.deepcopy(module, memo)


def round_to_tf32(values: Tensor) -> Tensor:
    # This gives each NaN its usual bits. A GPU's has all of them set, and would carry into a zero.
    rounded = values.to(torch.float32, copy=True).nan_to_num_(math.nan, math.inf, -math.inf)
    bits = rounded.view(torch.int32)
    bits.add_((bits >> 13).bitwise_and_(1)).add_(0xFFF).bitwise_and_(-0x2000)
    return rounded.to(values.dtype)


def round_to(level: Level, values: Tensor) -> Tensor:
    if level in STORAGE_TYPES:
        return values.to(STORAGE_TYPES[level]).to(values.dtype)
    return round_to_tf32(values)


def jitter(values: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """Each value, moved by a random share of itself of up to `size`, whose sign reverses it."""
    shares = torch.empty_like(values, device=generator.device).uniform_(-1, 1, generator=generator)
    return shares.mul_(size).add_(1).to(values.device).mul_(values)


def jitter_by_value(values: Tensor, size: float, generator: torch.Generator) -> Tensor:
    """Like `jitter`, in float64, but equal values move alike: the share is a hash of the bits."""
    if values.device != generator.device:
        return values
    odd = torch.randint(2**62, (), generator=generator, device=generator.device) * 2 + 1
    bits = values.to(torch.float64, copy=True).view(torch.int64).mul_(odd)
    bits.bitwise_right_shift_(12).bitwise_and_(2**52 - 1).bitwise_or_(0x3FF << 52)  # 1 to 2
    return bits.view(torch.float64).sub_(1.5).mul_(2 * size).add_(1).mul_(values)


def truncate_to_tf32(values: Tensor) -> Tensor:
    """As a tensor core does with float32 operands that nothing has rounded."""
    return (values.float().view(torch.int32) & -0x2000).view(torch.float32).to(values.dtype)


def _changed_before_bias(
    change: Change,
    result: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *_: Any,
    **__: Any,
) -> Tensor:
    """PyTorch rounds cuDNN's result first. The sums then all round one way, which a mean keeps."""
    if not isinstance(bias, Tensor):
        return result
    bias = bias.to(result.dtype)[(..., *[None] * (weight.dim() - 2))]
    return change(result - bias) + bias


def _holds_exact_wholes(values: Tensor, noise: float) -> bool:
    """As after `round`. No kernel rounds those, and noise would make a cast cut 6 down to 5."""
    return bool(((values == values.round()) & (values.abs() <= _LAST_WHOLE / noise)).all())


def _are_small_wholes(values: Iterable[Any]) -> bool:
    """Which every type holds, and every order adds up exactly."""
    floats = (x for x in tensors_in(values) if x.is_floating_point())
    return all(_holds_exact_wholes(x, derived_precision("bf16").result_jitter) for x in floats)


def _unfolds_too_far(x: Tensor) -> bool:
    return x.is_cpu and math.prod(x.shape[1:]) > LARGEST_FLOAT64_CPU_SAMPLE


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
