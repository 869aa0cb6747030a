"""A model's outputs by name, and the runs of the reference that their judges share."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Self

from torch import Tensor

from fusedserve.models.signature import named_outputs

from .selection import Selector


class Outputs(dict[str, Tensor]):
    @classmethod
    def of(cls, result: object) -> Self:
        """From whatever `forward` returned. Raises TypeError unless that holds only tensors."""
        return cls(named_outputs(result))

    def clone(self) -> "Outputs":
        return Outputs({name: value.clone() for name, value in self.items()})


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, Outputs):
            yield from value.values()


class SharedRuns:
    """Each output has a judge of its own. A run is kept until each has taken its output."""

    def __init__(self) -> None:
        self.names: list[str] = []  # known after the first run
        self.selector = Selector()  # that of the exact run
        self.reads_bits = False  # of floats, as integers
        self.convolves = self.has_long_products = False
        self._untaken: dict[Hashable, Outputs] = {}

    def output(self, name: str | None, key: Hashable, run: Callable[[], object]) -> Tensor:
        """With no name it is the first output. With no key the run is not shared."""
        outputs = self._untaken.get(key)
        if not outputs or name not in outputs:
            outputs = Outputs.of(run())
            self.names = self.names or list(outputs)
            if key is not None:
                self._untaken[key] = outputs
        return outputs.pop(name or self.names[0])
