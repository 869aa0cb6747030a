"""Inputs of the reference's own kind, with other values and at other sizes."""

import functools
import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fusedserve.models.base.informative import informative_input
from fusedserve.models.base.reference import Shape
from fusedserve.models.config.entries import InputEntry
from fusedserve.models.signature import INPUT, Port, Shapes, envelope, wire_type

from ..judge.arithmetic import Change
from ..judge.oracle import Inputs
from ..judge.pieces import elements, is_huge
from ..report import Misuse
from ..subject.problem import SEED, Problem, seed_everything
from .columns import find_columns, within_columns
from .declarations import Bounds, check_shape, declared_bounds, declared_keys
from .habits import (
    RandintRanges,
    holds_labels,
    is_float8,
    is_ordered,
    span_of,
    structure_of,
    unit_of,
    with_structure,
)
from .lengths import lengths_in

SMALL_ELEMENTS = 2**22
_MOST_DRAWN_ON_A_CPU = 2**18  # elements, which take it 2 ms


@dataclass(frozen=True)
class Style:
    """Normal values around a random mean for each sample and channel."""

    scale: float = 1.0
    mean_spread: float = 0.5
    offset: float = 0.0
    signed: bool = True
    folded: bool = False  # into the range of get_inputs(), for a reference that refuses others

    def __str__(self) -> str:
        offset = f" and offset {self.offset:g}" if self.offset else ""
        spread = f" (channel means of spread {self.mean_spread:g})" * (self.mean_spread != 0.5)
        kind = "signed" if self.signed else "positive"
        folded = " folded into the range of get_inputs()" * self.folded
        return f"{kind} inputs of scale {self.scale:g}{offset}{spread}{folded}"


def generator_for(elements: int, device: torch.device, seed: int) -> torch.Generator:
    """On the CPU unless that is slow, so that a small case is the same on every device."""
    return torch.Generator(device if elements > _MOST_DRAWN_ON_A_CPU else "cpu").manual_seed(seed)


class InputMaker:
    """Raises Misuse if `get_inputs()` contradicts what is declared.

    `checked` are the ports of an earlier check, which save running the reference on a CPU.
    """

    def __init__(
        self, problem: Problem, reference: nn.Module, checked: Sequence[Port] = ()
    ) -> None:
        self._problem = problem
        with RandintRanges() as ranges:
            first = self._from_file(0)
        self.positions = [i for i, x in enumerate(first) if isinstance(x, Tensor)]
        tensors = [first[i] for i in self.positions]
        if not tensors or any(x.is_complex() or not x.numel() for x in tensors):
            raise Misuse("get_inputs() must return a list with real, non-empty tensors in it.")
        if narrow := next((x.dtype for x in tensors if is_float8(x)), None):
            raise Misuse(
                f"An input is {narrow}, which the check cannot draw. Give it as float32, and have "
                "both models convert it."
            )
        self._labels = {
            i for i in self.positions if holds_labels(reference, first, i, problem.device)
        }
        draws = 5 if elements(tensors) <= SMALL_ELEMENTS else 2 if self._labels else 1
        self.stock = [first, *map(self._from_file, range(1, draws))]  # on the CPU, if huge
        self.structures = {i: structure_of(first[i]) for i in self.positions}
        self._units = {i: unit_of(first[i]) for i in self.positions if i not in self._labels}
        self.argument_names = problem.packing.names(_argument_names(reference, len(first)))
        names = [self.argument_names[i] for i in self.positions]
        # These three go by port.
        self.keys = declared_keys(problem.inputs, names)
        self.declared = [problem.inputs.get(key, InputEntry()) for key in self.keys]
        self.ports: tuple[Port, ...] = ()
        self.largest = problem.sizes
        self._ranges: dict[int, Bounds] = {}  # as declared
        named_sizes: dict[str, int] = {}
        for name, key, entry, i in zip(
            names, self.keys, self.declared, self.positions, strict=True
        ):
            examples = [draw[i] for draw in self.stock]
            check_shape(key, entry, first[i], named_sizes)
            if bounds := declared_bounds(key, entry, examples):
                self._ranges[i] = bounds
            kind, columns = wire_type(first[i].dtype, problem.dtype or "float32"), entry.columns
            has_rows = entry.shape is None or not any(isinstance(n, str) for n in entry.shape[-1:])
            if checked:
                columns = checked[len(self.ports)].columns
            elif kind == "int64" and has_rows and not bounds:
                columns = find_columns(reference, self.example, i, examples, ranges)
            port = Port(
                name if len(names) > 1 or problem.packing.keywords else INPUT,
                tuple(first[i].shape),
                kind,
                envelope(columns) if columns else bounds or ranges.bounds(examples),
                columns,
            )
            self.ports += (port,)
        self._shuffled = set() if self._units else self._fixed_labels()
        # By position, the axes along which an input may count. What is declared is tried as it is.
        entries = zip(self.positions, self.declared, strict=True)
        shapes = {i: first[i].shape for i, entry in entries if entry.shape is None}
        self.lengths = {
            i: found
            for i, port in zip(self.positions, self.ports, strict=True)
            if i not in self._ranges and (found := lengths_in(first[i], port.bounds, i, shapes))
        }

    def example(self, number: int) -> Inputs:
        """A copy of one draw of `get_inputs()`, on the device."""
        device = self._problem.device
        values = self.stock[number % len(self.stock)]
        return tuple(x.to(device, copy=True) if isinstance(x, Tensor) else x for x in values)

    def draw(self, style: Style | None, shapes: Shapes, seed: int) -> Inputs:
        """With no style the values are `get_inputs()`'s own. Masks always are, and most labels."""
        values, device = list(self.stock[seed % len(self.stock)]), self._problem.device
        for i, shape in zip(self.positions, shapes, strict=True):
            stock, generator = values[i], generator_for(math.prod(shape), device, 1000 * seed + i)
            if style is not None and i not in self._labels:
                x = self._floats(i, style, shape, generator)
                x = _folded(x, *span_of([draw[i] for draw in self.stock])) if style.folded else x
                values[i] = self._in_form(i, x.to(device, stock.dtype)).contiguous()
            elif (
                style is not None and (labels := self._new_labels(i, shape, generator)) is not None
            ):
                values[i] = labels.to(device, stock.dtype)
            else:
                x = _resized(stock, shape)
                values[i] = (x if x is stock else x.contiguous()).to(device, copy=True)
        return self.fitted(tuple(values))

    def fitted(self, inputs: Inputs) -> Inputs:
        """With each column within its range, and lengths that end within their axes."""
        values = list(inputs)
        for i, port in zip(self.positions, self.ports, strict=True):
            if port.columns:
                values[i] = within_columns(inputs[i], port.columns)
        for i, lengths in self.lengths.items():
            values[i] = lengths.fitted(values[i], inputs)
        return tuple(values)

    def changed(self, inputs: Inputs, change: Change) -> Inputs:
        """With labels, masks, ranges and the structure of matrices as they were."""
        return tuple(
            self._in_form(i, change(x)) if i in self._units else x for i, x in enumerate(inputs)
        )

    def continuous(self) -> list[int]:
        """The positions of the inputs whose values may be anything within their range."""
        return list(self._units)

    def is_bounded(self, position: int) -> bool:
        """Whether it has a declared range, outside which the server refuses it."""
        return position in self._ranges

    def _from_file(self, draw: int) -> Inputs:
        seed_everything(SEED + draw)
        values = self._problem.get_inputs()
        values = [values] if isinstance(values, Tensor) else list(values)
        device = "cpu" if is_huge(elements(values)) else self._problem.device
        return tuple(x.detach().to(device) if isinstance(x, Tensor) else x for x in values)

    def _floats(self, i: int, style: Style, shape: Shape, generator: torch.Generator) -> Tensor:
        x = informative_input(shape, generator, style.mean_spread)
        x = (x if style.signed else x.abs_()).mul_(style.scale).add_(style.offset)
        if i not in self._ranges:
            return x.mul_(self._units[i])
        # As near to zero as the range allows, with some values beyond its nearer end.
        low, high = self._ranges[i]
        unit = min(self._units[i], (high - low) / 4)
        return x.mul_(unit).add_(min(max(0, low + 2 * unit), high - 2 * unit))

    def _in_form(self, i: int, x: Tensor) -> Tensor:
        x = x.clamp(*self._ranges[i]) if i in self._ranges else x
        return with_structure(x, self.structures[i])

    def _new_labels(self, i: int, shape: Shape, generator: torch.Generator) -> Tensor | None:
        stock = self.stock[0][i]
        draw = functools.partial(torch.randint, generator=generator, device=generator.device)
        low, high = self._ranges.get(i, (0, 0))
        if high - low > 1 and not stock.is_floating_point():
            return draw(int(low), min(int(high) + 1, 2**63 - 1), shape)
        if i not in self._shuffled:
            return None
        picked: Tensor = stock.take(draw(stock.numel(), shape).to(stock.device))
        return picked

    def _fixed_labels(self) -> set[int]:
        """Those that are the same in every draw, like one sentence, so that no cases would differ.

        A mask counts only if nothing else can vary.
        """
        first, last = self.stock[0], self.stock[-1]
        fixed = [i for i in self._labels if torch.equal(first[i], last[i])]
        counts = {i: len(first[i].unique()) for i in fixed if not is_ordered(first[i])}
        others_vary = len(fixed) < len(self._labels) or any(n > 2 for n in counts.values())
        return {i for i, count in counts.items() if count > (2 if others_vary else 1)}


def _argument_names(reference: nn.Module, count: int) -> list[str]:
    parameters = inspect.signature(reference.forward).parameters.values()
    named = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return [named[i] if i < len(named) else f"{INPUT}{i}" for i in range(count)]


def _folded(x: Tensor, low: float, high: float) -> Tensor:
    """Mirrored at both ends, so that no value piles up there."""
    if not 0 < (width := high - low) < math.inf:
        return x
    x = x.sub_(low).abs_().fmod_(2 * width)
    return x.minimum(2 * width - x).add_(low).clamp_(max=high)


def _resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    for axis, size in enumerate(shape):
        if size < x.shape[axis]:
            x = x.narrow(axis, 0, size)
    for axis, size in enumerate(shape):
        if size > x.shape[axis]:
            x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x
