"""Say when every value came from PyTorch's own operators, as after a silent fallback.

Triton's kernels and an extension's write to memory behind the dispatcher's back. So each tensor is
summed when an operator leaves it, and again when the next one, or the caller, receives it.
"""

import sys
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from ..evidence import Evidence
from ..judge.outputs import tensors_in
from ..study import Study
from ..subject.candidate import Candidate
from ..subject.guard import Raised
from .unwritten_output import DispatchMode, new_memory_poisoned

_NONE_RAN = "No custom kernel ran: at its own size, PyTorch's operators computed every value."


def probe(study: Study, candidate: Candidate) -> Evidence:
    case = study.case(candidate, study.style, {})
    candidate.run(case)  # whatever it builds, tunes or captures on a first call
    if _has_compiled():  # under a mode that code would not run
        return Evidence(custom_kernel=True)
    arguments, watcher = candidate.arguments(case), _Watcher()
    watcher.leave(arguments)
    try:
        # Unpoisoned, new memory could already hold what a kernel then writes.
        with candidate.guard(case.about), new_memory_poisoned(), watcher:
            got = candidate.forward(arguments, case.about)
    except Raised:  # it cannot be watched
        candidate.renew()
        return Evidence()
    watcher.receive(got.values())
    return Evidence(custom_kernel=watcher.saw_one, notes=[] if watcher.saw_one else [_NONE_RAN])


def _has_compiled() -> bool:
    utils = sys.modules.get("torch._dynamo.utils")  # importing it takes seconds
    return bool(utils and utils.counters["stats"]["unique_graphs"])


class _Watcher(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.saw_one = False
        self._sums: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        self.saw_one |= func.namespace not in ("aten", "prim", "prims", "profiler")
        self.receive(given)
        result = func(*args, **kwargs or {})
        self.leave([*given, result])
        return result

    def leave(self, values: Collection[Any]) -> None:
        for storage in () if self.saw_one else _storages(values):
            self._sums[storage] = _sum(storage)

    def receive(self, values: Collection[Any]) -> None:
        known = (storage for storage in _storages(values) if storage in self._sums)
        self.saw_one = self.saw_one or any(self._sums[each] != _sum(each) for each in known)


def _storages(values: Collection[Any]) -> set[UntypedStorage]:
    plain = (x for x in tensors_in(values) if x.layout is torch.strided and not x.is_meta)
    bare = (value for value in values if isinstance(value, UntypedStorage))  # as `set_` takes
    return {*(x.untyped_storage() for x in plain), *bare}


def _sum(storage: UntypedStorage) -> int:
    """Of its bits, in words that wrap around, so that nothing is copied."""
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    whole = len(data) // 4 * 4
    return int(data[:whole].view(torch.int32).sum(dtype=torch.int32) + data[whole:].sum())
