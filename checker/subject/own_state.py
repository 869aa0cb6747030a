"""What a module keeps between its calls."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..judge.outputs import tensors_in


def own_values(module: nn.Module) -> list[Any]:
    """What its parts keep in their attributes and globals, and in the dicts and lists there."""
    parts = list(module.modules())
    scopes = {
        id(s): s for p in parts for s in (vars(p), getattr(type(p).forward, "__globals__", {}))
    }
    values = [value for scope in scopes.values() for value in scope.values()]
    return [*values, *(list(value.values()) for value in values if isinstance(value, dict))]


def keeps_state(module: nn.Module, run: Callable[[], object]) -> bool:
    """Whether `run` changes an attribute or a tensor of the module, as a cache or scratch does."""

    def state() -> list[tuple[Any, int]]:
        attributes = [value for part in module.modules() for value in vars(part).values()]
        tensors = [x for x in tensors_in(own_values(module)) if not x.is_inference()]
        sized = [(x, len(x) if isinstance(x, list | dict) else 0) for x in attributes]
        return [*sized, *((tensor, tensor._version) for tensor in tensors)]

    before = state()  # which keeps the values alive, and so their ids apart
    run()
    return [(id(x), n) for x, n in before] != [(id(x), n) for x, n in state()]
