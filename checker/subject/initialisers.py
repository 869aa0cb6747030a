"""A check builds dozens of candidates, and one thread takes seconds to draw a large layer."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from fusedserve.models.weights import State

_NAMES = ("kaiming_uniform_", "kaiming_normal_", "xavier_uniform_", "xavier_normal_", "normal_")
LEAST_ELEMENTS = 2**20
_GLANCE = 8  # values, which rule most weights out


class KnownDraws:
    """A draw that has given one of the stock weights is copied from there when it comes again.

    The tensor and the generator are left exactly as the draw would leave them.
    """

    def __init__(self, stock: State) -> None:
        self._large = [weight for weight in stock.values() if weight.numel() >= LEAST_ELEMENTS]
        self._known: dict[Hashable, tuple[Tensor, Tensor]] = {}  # the generator's state comes last

    @contextlib.contextmanager
    def reused(self) -> Iterator[None]:
        with contextlib.ExitStack() as patches:
            for name in _NAMES if self._large else ():
                fill = functools.partial(self._fill, getattr(nn.init, name))
                patches.enter_context(mock.patch.object(nn.init, name, fill))
            yield

    def _fill(self, draw: Callable[..., Tensor], tensor: Tensor, *args: Any, **options: Any) -> Any:
        is_plain = all(isinstance(x, float | int | str | None) for x in (*args, *options.values()))
        is_plain &= tensor.is_cpu and tensor.is_contiguous()
        if not is_plain or tensor.numel() < LEAST_ELEMENTS:
            return draw(tensor, *args, **options)
        form, before = (tensor.shape, tensor.dtype), torch.get_rng_state().numpy().tobytes()
        key = (draw, form, args, *options.items(), before)
        if key in self._known:
            values, after = self._known[key]
            tensor.detach().copy_(values)
            torch.set_rng_state(after)
            return tensor
        draw(tensor, *args, **options)
        for weight in self._large:
            if (weight.shape, weight.dtype) == form and all(
                torch.equal(weight.flatten()[part].cpu(), tensor.flatten()[part])
                for part in (slice(_GLANCE), slice(None))
            ):
                self._known[key] = weight, torch.get_rng_state()
                break
        return tensor
