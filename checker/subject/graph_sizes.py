"""Give a compiled model a graph for each size that it may be asked for.

Each graph has guards, which say what sizes it takes. Size 1 always has a graph of its own, and
Inductor may split an axis anywhere. So every size is tried on the guards, which runs nothing.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator

from torch import Tensor

from fusedserve.models.signature import BATCH

from ..cases.sizes import Sizes
from ..judge.oracle import Inputs
from .compiled import Compiled

_MOST_GRAPHS = 32
_EVERY_SIZE_TO = 1024  # and then the powers of two, and the largest
_MOST_ELEMENTS = 2**26  # of the inputs, in a size that nothing declares
_MOST_CORNER_AXES = 4


def cover_sizes(
    model: Compiled,
    sizes: Sizes,
    declared: Collection[str],
    example: Inputs,
    run: Callable[[dict[str, int]], object],
) -> list[str]:
    """Returns notes on what is left to run eagerly.

    `run` calls the model at the sizes that it is given, unless the reference refuses them.
    """
    compiler, notes = model.compiler, []
    counts = compiler.counts
    run({})
    axes = [name for name in sizes.own if name == BATCH or name in declared]
    # After a graph break the later graphs' guards can only be reached by running.
    is_whole = not counts.breaks and counts.run == 1
    for changes in [*_corners(sizes, axes), *(_lines(sizes, axes) if is_whole else ())]:
        if is_whole and compiler.has_graph(model.module, _blanks(example, sizes, changes)):
            continue
        if counts.compiled >= _MOST_GRAPHS * max(1, counts.run):
            notes.append(
                f"It needs a graph for nearly every size, and only {counts.compiled} were "
                "compiled. Other sizes run eagerly."
            )
            break
        run(changes)
    if counts.breaks:
        reason = counts.breaks[0].strip().partition("\n")[0]
        notes.append(f"torch.compile leaves a part of it to run eagerly ({reason}).")
    return notes


def _blanks(example: Inputs, sizes: Sizes, changes: dict[str, int]) -> Inputs:
    shapes = iter(sizes.shapes(changes))
    return tuple(
        x.new_empty(()).expand(next(shapes)) if isinstance(x, Tensor) else x for x in example
    )


def _corners(sizes: Sizes, axes: list[str]) -> list[dict[str, int]]:
    def ends(name: str) -> list[int]:
        largest = sizes.largest.get(name, max(2, sizes.own[name]))
        return sorted({1, min(2, largest), sizes.own[name], largest}, key=lambda n: n == 1)

    names = axes[:_MOST_CORNER_AXES]
    return [dict(zip(names, row, strict=True)) for row in itertools.product(*map(ends, names))]


def _lines(sizes: Sizes, axes: list[str]) -> Iterator[dict[str, int]]:
    """Along each axis, with the others at 1, at their own sizes, and at their largest."""
    tops = {name: sizes.largest.get(name, sizes.own[name]) for name in axes}
    for name in axes:
        top = sizes.largest.get(name, _EVERY_SIZE_TO)
        steps = [*range(1, min(top, _EVERY_SIZE_TO)), *(2**n for n in range(10, top.bit_length()))]
        for others in (dict.fromkeys(axes, 1), {}, tops) if len(axes) > 1 else ({},):
            for size in (*steps, top):
                changes = others | {name: size}
                elements = sum(map(math.prod, sizes.shapes(changes)))
                if name in sizes.largest or elements <= _MOST_ELEMENTS:
                    yield changes
