"""Keep the functions that a candidate replaces, such as `F.gelu`, away from its reference.

Both run in one process, so the reference would otherwise call the very kernel that is in question,
or be slowed by a setting that the candidate has changed.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn

_PYTORCH = (torch, Tensor, nn, nn.functional, torch.linalg, torch.special, torch.fft)
_DEFAULT_DTYPE = "PyTorch's default dtype"
# How to read each, and how to set it.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    _DEFAULT_DTYPE: (torch.get_default_dtype, torch.set_default_dtype),
    **{
        f"cudnn.{flag}": (
            functools.partial(getattr, cudnn, flag),
            functools.partial(setattr, cudnn, flag),
        )
        for flag in ("enabled", "benchmark", "deterministic")
    },
    **{
        f"{kind}_sdp": (getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp"))
        for kind in ("flash", "mem_efficient", "cudnn", "math")
    },
}

# The process's own, as the replacements are.
_watched: set[Any] = set()
_replacements: dict[tuple[Any, str], Any] = {}
_changed_settings: dict[str, Any] = {}


def watch(reference: nn.Module) -> None:
    """Call it before any of the candidate's code has run."""
    _watched.update(_PYTORCH, *(type(layer).__mro__[:-1] for layer in reference.modules()))


def replaced_names() -> list[str]:
    names = sorted(f"{owner.__name__}.{name}" for owner, name in _replacements)
    return [*names, _DEFAULT_DTYPE] if _DEFAULT_DTYPE in _changed_settings else names


@contextlib.contextmanager
def confined() -> Iterator[None]:
    """What has been replaced in such a block is replaced in these blocks alone."""
    originals = {owner: dict(vars(owner)) for owner in _watched}
    for (owner, name), function in _replacements.items():
        setattr(owner, name, function)
    try:
        with _its_settings() if _watched else contextlib.nullcontext():
            yield
    finally:
        _replacements.clear()
        for owner, members in originals.items():
            now = dict(vars(owner))  # a copy, since another thread may import meanwhile
            changed = ((name, new) for name, new in now.items() if new is not members.get(name))
            for name, new in changed:
                inherited = any(hasattr(base, name) for base in getattr(owner, "__bases__", ()))
                if not (name in members or inherited) or not callable(new) or _is_dynamos(new):
                    continue
                _replacements[owner, name] = new
                if name in members:
                    setattr(owner, name, members[name])
                else:
                    delattr(owner, name)


@contextlib.contextmanager
def _its_settings() -> Iterator[None]:
    ours = {name: read() for name, (read, _) in _SETTINGS.items()}
    for name, value in _changed_settings.items():
        _SETTINGS[name][1](value)
    try:
        yield
    finally:
        _changed_settings.clear()
        for name, (read, write) in _SETTINGS.items():
            if (value := read()) != ours[name]:
                _changed_settings[name] = value
                write(ours[name])


def _is_dynamos(function: object) -> bool:
    """Dynamo wraps a few functions when it is first used, and relies on that."""
    module = getattr(function, "__globals__", {}).get("__name__", "")
    return bool(module.startswith(("torch._dynamo", "torch._compile")))
