"""Say when every value came from PyTorch's own operators, as after a silent fallback.

Triton's kernels and an extension's write to memory behind the dispatcher's back. So each tensor is
summed when an operator leaves it, and again when the next one, or the caller, receives it.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import UntypedStorage

from ..evidence import Evidence
from ..study import Study
from ..subject.candidate import Candidate
from ..subject.guard import Raised
from .dispatch import DispatchMode, bytes_of, has_compiled, storages
from .unwritten_output import new_memory_poisoned

_NONE_RAN = "No custom kernel ran: at its own size, PyTorch's operators computed every value."


def probe(study: Study, candidate: Candidate) -> Evidence:
    case = study.case(candidate, study.style, {})
    candidate.run(case)  # whatever it builds, tunes or captures on a first call
    if has_compiled():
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
        for storage in () if self.saw_one else storages(values):
            self._sums[storage] = _sum(storage)

    def receive(self, values: Collection[Any]) -> None:
        known = (storage for storage in storages(values) if storage in self._sums)
        self.saw_one = self.saw_one or any(self._sums[each] != _sum(each) for each in known)


def _sum(storage: UntypedStorage) -> int:
    """Of its bits, in words that wrap around, so that nothing is copied."""
    data = bytes_of(storage)
    whole = len(data) // 4 * 4
    return int(data[:whole].view(torch.int32).sum(dtype=torch.int32) + data[whole:].sum())
