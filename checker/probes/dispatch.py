"""For the probes that see each of PyTorch's operators as the candidate calls it."""

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._python_dispatch import TorchDispatchMode

from ..cases.case import Case
from ..judge.oracle import Inputs
from ..judge.outputs import tensors_in
from ..subject.candidate import Candidate
from ..subject.guard import Raised


class DispatchMode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it


def has_compiled() -> bool:
    """What torch.compile has made does not run under a mode."""
    utils = sys.modules.get("torch._dynamo.utils")  # importing it takes seconds
    return bool(utils and utils.counters["stats"]["unique_graphs"])


def call_under(mode: DispatchMode, candidate: Candidate, case: Case, arguments: Inputs) -> bool:
    """False if the candidate cannot run under a mode, which is no fault."""
    if has_compiled():
        return False
    try:
        with candidate.guard(case.about), mode:
            candidate.module(*arguments)
    except Raised:
        candidate.renew()
        return False
    return True


def dense_tensors(values: Collection[Any]) -> list[Tensor]:
    return [x for x in tensors_in(values) if x.layout is torch.strided and not x.is_meta]


def storages(values: Collection[Any]) -> set[UntypedStorage]:
    bare = (value for value in values if isinstance(value, UntypedStorage))  # as `set_` takes
    return {*(x.untyped_storage() for x in dense_tensors(values)), *bare}


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
