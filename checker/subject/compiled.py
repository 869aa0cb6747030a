"""A reference under torch.compile, as the check runs it and as the server does.

The check compiles whole graphs ahead of time, and the server loads those. A model that cannot be
compiled so is left to Dynamo, which keeps its graphs in the process that traced them.
"""

import types
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch import Tensor, nn

from fusedserve.models.config.entries import InputEntry, PairEntry
from fusedserve.models.signature import Shapes

from ..cases.inputs import InputMaker
from ..report import brief
from .own_state import keeps_state
from .stored_graphs import Unstorable, WholeGraph, compile_whole

_BACKEND = "inductor"

Axes = Mapping[int, list[int]]  # for the position of each argument that is a tensor


class Reached(Exception):
    """Ends a dry run, before any work is done."""


class _Whole(NamedTuple):
    graph: WholeGraph
    shapes: Shapes  # that it was compiled at
    training: bool
    constants: str = ""  # its other arguments, which the check varies


class Compiler:
    """The graphs of one loaded model. They take weights as inputs, so any instance can use them.

    It is for one thread at a time.
    """

    def __init__(self, dynamic_axes: Axes) -> None:
        self._dynamic_axes = dynamic_axes
        self._whole: list[_Whole] = []
        self.unstorable = ""  # why Dynamo compiles it, once that is so
        self.counts = counts = types.SimpleNamespace(compiled=0, run=0, breaks=[], is_dry=False)

        def backend(graph: torch.fx.GraphModule, examples: list[Tensor]) -> Callable[..., Any]:
            compiled = torch._dynamo.lookup_backend(_BACKEND)(graph, examples)
            counts.compiled += 1

            def counted(*arguments: Any) -> Any:
                counts.run += 1
                if counts.is_dry:
                    raise Reached
                return compiled(*arguments)

            return counted

        # Dynamo keeps its graphs on the function's code and in its globals, so both are new.
        scope = {"__builtins__": __builtins__, "torch": torch, "Reached": Reached}
        call = types.FunctionType(_call.__code__.replace(), scope)
        self._compiling = torch.compile(call, backend=backend)
        self._frozen = torch._dynamo.run(call)
        weakref.finalize(self, torch._dynamo.eval_frame.remove_from_cache, call).atexit = False

    def run(self, module: nn.Module, arguments: Sequence[Any], may_compile: bool) -> Any:
        """Unless it may compile, a size that no graph takes runs eagerly, and `counts.run` is 0."""
        self.counts.run = 0
        # A graph is also specific to the thread's modes, and to how a tensor was made.
        with torch.inference_mode(False), torch.no_grad():
            arguments = [self._fresh(x) for x in arguments]
            if graph := self._find(module, arguments):
                self.counts.run = 1
                return None if self.counts.is_dry else graph.run(module, *arguments)
            if not may_compile:
                return self._frozen(self.counts, module, *self._marked(arguments))
            if not (unstorable := self.unstorable):
                try:
                    return self._compile_and_run(module, arguments)
                except (torch.OutOfMemoryError, MemoryError):
                    raise
                except Exception as error:
                    unstorable = _reason(error)
            return self._trace_and_run(module, arguments, unstorable)

    def stored(self, module: nn.Module, arguments: Sequence[Any]) -> list[tuple[Shapes, bytes]]:
        """The graphs for such a call at any size, each with the shapes that it was compiled at."""
        wanted = module.training, _constants(arguments)
        return [
            (w.shapes, w.graph.data) for w in self._whole if (w.training, w.constants) == wanted
        ]

    def restore(self, stored: Iterable[tuple[Shapes, bytes]], training: bool) -> None:
        """Whatever it compiles after this, Dynamo does."""
        self._whole, self.unstorable = [], "only the check stores graphs"
        self._whole = [_Whole(WholeGraph(data), shapes, training) for shapes, data in stored]

    def has_graph(self, module: nn.Module, arguments: Sequence[Any]) -> bool:
        """Whether `run` would find a graph. It costs only the test of the graphs' guards."""
        self.counts.is_dry = True
        try:
            self.run(module, arguments, may_compile=False)
        except Reached:
            pass
        finally:
            self.counts.is_dry = False
        return bool(self.counts.run)

    def _find(self, module: nn.Module, arguments: Sequence[Any]) -> WholeGraph | None:
        graphs = (each.graph for each in self._whole if each.training == module.training)
        return next((graph for graph in graphs if graph.takes(module, *arguments)), None)

    def _compile_and_run(self, module: nn.Module, arguments: Sequence[Any]) -> dict[str, Tensor]:
        """From its bytes, so that the check runs what the server will."""
        graph = WholeGraph(compile_whole(module, self._marked(arguments), _BACKEND))
        if not graph.takes(module, *arguments):
            raise Unstorable("a stored graph refuses the arguments that it was compiled for")
        outputs: dict[str, Tensor] = {}
        if keeps_state(module, lambda: outputs.update(graph.run(module, *arguments))):
            self._whole, self.unstorable = [], "it changes its own attributes when it runs"
        else:
            shapes = tuple(tuple(x.shape) for x in arguments if isinstance(x, Tensor))
            self._whole.append(_Whole(graph, shapes, module.training, _constants(arguments)))
        self.counts.compiled += 1
        self.counts.run = 1
        return outputs

    def _trace_and_run(self, module: nn.Module, arguments: Sequence[Any], unstorable: str) -> Any:
        breaks = torch._dynamo.utils.counters["graph_break"]
        before = breaks.copy()
        try:
            result = self._compiling(self.counts, module, *self._marked(arguments))
        finally:
            self.counts.breaks += breaks - before
        # Not before, since the arguments may have been at fault.
        self._whole, self.unstorable = [], unstorable
        return result

    def _fresh(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        tensor = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        if not self.counts.is_dry:
            tensor.copy_(value)
        return tensor

    def _marked(self, arguments: Sequence[Any]) -> list[Any]:
        """Other tensors on the same memory, since a loaded graph refuses one that has marks."""
        marked = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        for position, axes in self._dynamic_axes.items():
            torch._dynamo.maybe_mark_dynamic(marked[position], axes)
        return marked


class Compiled(nn.Module):
    def __init__(self, module: nn.Module, compiler: Compiler) -> None:
        super().__init__()
        self.module, self.compiler = module, compiler

    def forward(self, *arguments: Any) -> Any:
        result = self.compiler.run(self.module, arguments, may_compile=True)
        if not self.compiler.counts.run:
            raise RuntimeError("torch.compile made no graph of it, so it would run eagerly")
        return result

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under the reference's own keys."""
        return self.module.state_dict(*args, **kwargs)


def dynamic_axes(entry: PairEntry, inputs: Mapping[str, InputEntry], maker: InputMaker) -> Axes:
    """All but those that are declared with a fixed size. Dynamo fixes those that the model does."""
    axes = {}
    for position, port in zip(maker.positions, maker.ports, strict=True):
        given = inputs.get(port.name) or inputs.get(maker.argument_names[position])
        shape = given.shape if given and given.shape else [""] * len(port.axes)
        free = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
        axes[position] = [] if entry.own_size else free
    return axes


def _constants(arguments: Sequence[Any]) -> str:
    return repr([x.dtype if isinstance(x, Tensor) else x for x in arguments])


def _reason(error: Exception) -> str:
    if isinstance(error, Unstorable):
        return str(error)
    if isinstance(error, torch._dynamo.exc.Unsupported):
        return "it is not one whole graph"
    return f"PyTorch's ahead-of-time compilation raised {brief(error).rstrip('.')}"


def _call(counts: Any, module: nn.Module, *arguments: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling() and counts.is_dry:
        raise Reached
    return module(*arguments)
