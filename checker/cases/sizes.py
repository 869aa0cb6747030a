"""The sizes that a model takes, and those at which it is tried."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from fusedserve.models.signature import BATCH, Padding, Port, Shapes

from ..judge.pieces import is_huge

_WORKING_BATCH = 4
_WORKING_INPUTS, _WORKING_INTERMEDIATES = 2**18, 2**22  # elements
_LEAST_HALVED = 32
_LOST_SCORE = 0.05


@dataclass(frozen=True)
class Sizes:
    ports: tuple[Port, ...]
    own: dict[str, int]
    largest: dict[str, int]  # as declared, or where a greater size could index past a table's end
    declared: frozenset[str] = frozenset()  # the axes that the configuration names
    growth: float = 1.0  # the reference's largest tensor over its inputs, in elements
    small: dict[str, int] = field(default_factory=dict)  # where a small batch is still too large
    padding: Padding | None = None  # once it is shown to change no result
    frozen: tuple[str, ...] = ()  # why each axis that the reference lets vary is fixed

    def shapes(self, changes: Mapping[str, int]) -> Shapes:
        return tuple(port.shape({**self.own, **changes}) for port in self.ports)

    def elements(self, changes: Mapping[str, int]) -> int:
        return sum(map(math.prod, self.shapes(changes)))

    def work(self, changes: Mapping[str, int]) -> float:
        """The elements in the largest tensor of a run, about."""
        return self.growth * self.elements(changes)

    def working_batch(self) -> dict[str, int]:
        """A smaller batch, where the file's own is slow."""
        slow = self.elements({}) > _WORKING_INPUTS or self.work({}) > _WORKING_INTERMEDIATES
        return {BATCH: _WORKING_BATCH} if slow and self.own.get(BATCH, 0) > _WORKING_BATCH else {}

    def working(self) -> dict[str, int]:
        """Small enough to run often."""
        return self.working_batch() | self.small

    def at_most(self, name: str, size: int) -> int:
        return min(size, self.largest.get(name, size))

    def others(self, name: str) -> list[int]:
        """Tiny, odd, and past the end of the last tile."""
        own = self.own[name]
        sizes = [1, 3, own + 1] if name == BATCH else [2, own // 2 | 1, own // 2, own + 1]
        most = self.largest.get(name, math.inf)
        return [size for size in dict.fromkeys(sizes) if 0 < size <= most and size != own]

    def ends(self, name: str) -> list[int]:
        """Of a declared axis: the least size and the largest, unless they are tried anyway."""
        sizes = [1, self.largest.get(name, 1)] if name in self.declared else []
        return [n for n in dict.fromkeys(sizes) if n not in (self.own[name], *self.others(name))]

    def place(self, name: str) -> str:
        port = next(port for port in self.ports if name in port.axes)
        return f"axis {port.axes.index(name)} of {port.name}"

    def fixing(self, *names: str, because: str | None = None) -> "Sizes":
        def fix(port: Port) -> Port:
            axes = tuple(self.own[str(axis)] if axis in names else axis for axis in port.axes)
            return replace(port, axes=axes)

        own, largest, small = (
            {name: size for name, size in sizes.items() if name not in names}
            for sizes in (self.own, self.largest, self.small)
        )
        places = ", ".join(f"{self.place(name)} at {self.own[name]}" for name in names)
        frozen = (*self.frozen, f"Fixed: {places}. {because}") if because and names else self.frozen
        ports = tuple(map(fix, self.ports))
        return replace(self, ports=ports, own=own, largest=largest, small=small, frozen=frozen)


def with_small_sizes(sizes: Sizes, score: Callable[[dict[str, int]], float]) -> Sizes:
    """Halves axes while even a small batch is too large, and the case stays as informative."""
    tried, best = sizes.working_batch(), None
    left = {name: size for name, size in sizes.own.items() if name != BATCH}
    while left and is_huge(2 * sizes.work(tried)):
        best = score(tried) if best is None else best
        name = max(left, key=left.__getitem__)
        half = left.pop(name) // 2
        if 2 * half >= _LEAST_HALVED and score(tried | {name: half}) >= best - _LOST_SCORE:
            tried[name] = left[name] = half
    return replace(sizes, small={name: size for name, size in tried.items() if name != BATCH})
