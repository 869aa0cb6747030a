"""Work on a large case a piece at a time, so that a check needs little more than its reference."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .outputs import tensors_in

PIECE = 2**23  # elements, which are 64 MiB in float64
_PIECES_IN_HUGE = 8
_COPIES_TO_SPARE = 4


def elements(values: Iterable[Any]) -> int:
    return sum(map(Tensor.numel, tensors_in(values)))


def is_huge(count: float) -> bool:
    """Too many elements to keep a spare copy of."""
    return count > _PIECES_IN_HUGE * PIECE


def may_stay_on(device: torch.device, values: Iterable[Any]) -> bool:
    """Huge tensors wait on the host, unless the greatest need so far leaves ample room for them."""
    tensors = list(tensors_in(values))
    if device.type != "cuda" or not is_huge(elements(tensors)):
        return True
    free, total = torch.cuda.mem_get_info(device)
    cap = total * torch.cuda.get_per_process_memory_fraction(device)
    limit = min(cap, free + torch.cuda.memory_reserved(device))
    wanted = _COPIES_TO_SPARE * sum(x.nbytes for x in tensors)
    return torch.cuda.max_memory_allocated(device) + wanted <= limit


def is_large_matrix(weight: Tensor) -> bool:
    return weight.dim() == 2 and len(weight) > rows_in_piece(weight.shape[1])


def rows_in_piece(row: float) -> int:
    return max(1, int(PIECE // max(row, 1)))


def flat_pieces(x: Tensor) -> tuple[Tensor, ...]:
    return torch.split(x.reshape(-1), PIECE)


def scattered(count: int, most: int, device: torch.device) -> Tensor:
    """Flat indices that step by a prime, so that no axis is met at one index only."""
    return torch.arange(min(count, most), device=device) * (2**31 - 1) % max(count, 1)


def sample(x: Tensor) -> Tensor:
    """Its values in float64, or as many of them as make a small piece."""
    most = PIECE // 8
    return (x.take(scattered(x.numel(), most, x.device)) if x.numel() > most else x).double()


def fingerprint(values: Iterable[Any]) -> list[int]:
    """Changes with any bit of any tensor, and with the order of its elements."""
    sums: list[int] = []
    for x in tensors_in(values):
        whole = getattr(torch, f"int{8 * x.element_size()}")
        pieces = [piece.view(whole) for piece in flat_pieces(x)]
        odd = torch.arange(1, 2 * len(pieces[0]), 2, device=x.device)
        sums += torch.stack([(odd[: len(piece)] * piece).sum() for piece in pieces]).tolist()
    return sums


@dataclass(frozen=True)
class Cut:
    """Some rows of these inputs, with the other inputs whole, give those rows of each output."""

    positions: tuple[int, ...]
    output_axes: Mapping[str, int]
    growth: float = 1.0  # the elements that a judge holds, for each element of the inputs

    def length(self, inputs: tuple[Any, ...]) -> int:
        return len(inputs[self.positions[0]])

    def pieces(self, inputs: tuple[Any, ...]) -> list[slice]:
        """Of nearly equal size."""
        length = self.length(inputs)
        number = -(-length // rows_in_piece(self.growth * elements(inputs) / length))
        return [slice(n * length // number, (n + 1) * length // number) for n in range(number)]

    def of_inputs(self, inputs: tuple[Any, ...], rows: slice) -> tuple[Any, ...]:
        return tuple(x[rows] if i in self.positions else x for i, x in enumerate(inputs))
