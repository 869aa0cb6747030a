"""Have a compiled model's graphs for all its sizes before it serves, and never compile after."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedserve.checker.judge.oracle import Inputs
from fusedserve.checker.report import brief
from fusedserve.checker.subject.compiled import Compiled
from fusedserve.checker.subject.graph_sizes import cover_sizes
from fusedserve.models.base.reference import ShapeError, show
from fusedserve.models.signature import Shapes

from ..telemetry.logs import log
from .sizing import Sizer

Run = Callable[[Shapes], object]  # calls the model on valid values


class Precompiled:
    """It gets its graphs from `restore` or `compile`. A size with none runs eagerly, and warns."""

    def __init__(self, name: str, compiled: nn.Module) -> None:
        assert isinstance(compiled, Compiled)
        self._name, self._model, self._compiler = name, compiled, compiled.compiler
        self._may_compile = self._has_warned = False
        self._fewest_graphs = math.inf  # that a call has run

    def __call__(self, *arguments: Any) -> Any:
        result = self._compiler.run(self._model.module, arguments, self._may_compile)
        graphs = self._compiler.counts.run
        if self._may_compile:
            self._fewest_graphs = min(self._fewest_graphs, graphs)
        elif graphs < max(1, self._fewest_graphs) and not self._has_warned:
            self._has_warned = True
            shapes = " and ".join(show(x.shape) for x in arguments if isinstance(x, Tensor))
            log.warning(
                "%s was not compiled for the shape %s, so such requests run eagerly. Name the axes "
                "in inputs.NAME.shape, and give their largest sizes in sizes.",
                self._name, shapes,
            )  # fmt: skip
        return result

    def restore(self, graphs: Sequence[tuple[Shapes, bytes]], run: Run) -> bool:
        """Says whether it now has the graphs that its check stored."""
        self._fewest_graphs = 1
        try:
            self._compiler.restore(graphs, self._model.module.training)
            for shapes, _ in graphs:
                run(shapes)  # a kernel loads and tunes itself on its first call, as no capture may
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            log.warning("The stored graphs of %s cannot be used: %s", self._name, brief(error))
            return False
        return bool(graphs)

    def compile(
        self, sizer: Sizer, declared: Collection[str], example: Inputs, run: Run
    ) -> list[str]:
        """Returns notes on what is left to run eagerly."""
        sizes = sizer.sizes

        def run_if_taken(changes: dict[str, int]) -> None:
            try:
                sizer.footprint(sizes.own | changes)
            except ShapeError:
                return
            shapes = sizes.shapes(changes)
            log.info("Compiling %s for %s", self._name, " and ".join(map(show, shapes)))
            run(shapes)

        self._compiler.restore((), self._model.module.training)
        self._may_compile, self._fewest_graphs = True, math.inf
        notes = cover_sizes(self._model, sizes, declared, example, run_if_taken)
        self._may_compile = False
        return notes
