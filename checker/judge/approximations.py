"""Run a reference with the formulas that kernels commonly put in place of its own.

A candidate that uses one is held to that reference at the full tolerance, so allowing an
approximation widens nothing.
"""

import collections
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715  # of GELU's tanh form
_SIGMOID_SLOPE = 1.702

Constants = tuple[float, float]  # a and b in the tanh form's tanh(a x + b x^3)
_IN_FULL = (_SLOPE, _SLOPE * _CUBIC)
# Rounded or cut to three or four digits, before or after the two are multiplied. The crudest leads.
SHORT_CONSTANTS: list[Constants] = [
    (slope, cubic)
    for slope in (0.7978, 0.7979, 0.798, _SLOPE)
    for cubic in (0.0356, 0.0357, 0.03568, *(slope * c for c in (0.0447, 0.04471, 0.04472, _CUBIC)))
    if (slope, cubic) != _IN_FULL
]


def _tanh_form(x: Tensor, constants: Constants) -> Tensor:
    return torch.tanh(constants[0] * x + constants[1] * x**3)


def _gelu_by_tanh(x: Tensor, constants: Constants) -> Tensor:
    if constants == _IN_FULL:
        return functional.gelu(x, approximate="tanh")
    return 0.5 * x * (1 + _tanh_form(x, constants))


def _input_of_gelu(u: Tensor) -> Tensor:
    """From the argument of its tanh, by the cubic's one real root."""
    root = math.sqrt(3 * _CUBIC)
    return 2 / root * torch.sinh(torch.asinh(1.5 * root / _SLOPE * u) / 3)


TANH, SHORTENED = "tanh GELU", "tanh GELU with shorter constants"
# What each puts in place of which function. A reference may spell GELU out, with erf or tanh.
FORMULAS: dict[str, dict[str, Callable[[Tensor, Constants], Tensor]]] = {
    TANH: {"gelu": _gelu_by_tanh, "erf": lambda z, c: _tanh_form(z * math.sqrt(2), c)},
    SHORTENED: {"gelu_tanh": _gelu_by_tanh, "tanh": lambda u, c: _tanh_form(_input_of_gelu(u), c)},
    "sigmoid GELU": {
        **dict.fromkeys(("gelu", "gelu_tanh"), lambda x, _: x * torch.sigmoid(_SIGMOID_SLOPE * x)),
        "erf": lambda z, _: torch.tanh(z * (_SIGMOID_SLOPE / math.sqrt(2))),
    },
    "exact GELU": {
        "gelu_tanh": lambda x, _: functional.gelu(x),
        "tanh": lambda u, _: torch.erf(_input_of_gelu(u) / math.sqrt(2)),
    },
}


@dataclass(frozen=True)
class Approximation:
    formula: str  # a key of FORMULAS
    calls: tuple[int, ...] | None = None  # of those that it could replace, counted from 0; or all
    constants: Constants | None = None  # of a tanh GELU, if they are short


class Approximating(TorchFunctionMode):
    """For one run of a reference."""

    def __init__(self, approximations: Sequence[Approximation] = ()) -> None:
        super().__init__()
        self._approximations = approximations
        self.calls: collections.Counter[str] = collections.Counter()  # that a formula could replace
        self._met_cubic = False  # so that the next tanh is that of a GELU

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").partition(".")[0].removeprefix("special_")
        name += "_tanh" if kwargs.get("approximate") == "tanh" else ""
        fitting = [formula for formula, functions in FORMULAS.items() if name in functions]
        if name == "tanh":
            fitting = [formula for formula in fitting if formula != SHORTENED or self._met_cubic]
            self._met_cubic = False
        self._met_cubic |= any(isinstance(x, float) and x == _CUBIC for x in args)
        if not (fitting and args) or "out" in kwargs:
            return func(*args, **kwargs)
        self.calls.update(fitting)
        for each in self._approximations:
            is_here = each.calls is None or self.calls[each.formula] - 1 in each.calls
            if each.formula in fitting and is_here:
                return FORMULAS[each.formula][name](args[0], each.constants or _IN_FULL)
        return func(*args, **kwargs)


def approximating(
    approximations: Sequence[Approximation],
) -> AbstractContextManager[Any]:
    """With none there is no mode, under which PyTorch's own layers would skip their fast paths."""
    return Approximating(approximations) if approximations else nullcontext()
