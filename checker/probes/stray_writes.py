"""A store with no mask leaves the output right, and spoils whichever tensor lies after it.

So each tensor that the candidate is given or makes is followed by a guard band of known bytes.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..cases.case import Case
from ..evidence import Evidence, found
from ..judge.arithmetic import copies
from ..judge.pieces import is_huge
from ..report import Finding, Kind
from ..study import Study
from ..subject.candidate import Candidate
from .dispatch import DispatchMode, bytes_of, call_under, dense_tensors, storages

_BAND_BYTES = 2**14
_FILL = 0xA5  # a negative float of every width, which an activation in place would change
_MOST_HELD_BYTES = 2**28
_MESSAGE = "It writes past the end of a tensor, as a store with no mask or bounds check does."


def probe(study: Study, candidate: Candidate) -> Evidence:
    if is_huge(study.sizes.work({})):
        return Evidence()
    finding = find_stray_write(candidate, study.case(candidate, study.style, {}))
    return found(finding) if finding else Evidence()


def find_stray_write(candidate: Candidate, case: Case) -> Finding | None:
    if is_huge(candidate.standard.work(case.inputs)):
        return None
    arguments, bands = copies(case.inputs), GuardBands(candidate.guard.device)
    bands.add(storages(arguments))
    has_strayed = call_under(bands, candidate, case, arguments) and bands.were_written()
    return Finding(Kind.WRONG, _MESSAGE, case.about) if has_strayed else None


class GuardBands(DispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._was_written = device, False
        self._ends: dict[UntypedStorage, int] = {}  # where each band starts
        self._held_bytes = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = [*args, *(kwargs or {}).values()]
        result = func(*args, **kwargs or {})
        for x in dense_tensors([*given, result]):
            end = self._ends.get(storage := x.untyped_storage())
            if end is not None and _extent(x) > end:  # it was resized, and the band is its own
                del self._ends[storage]
        is_capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        # Another library's operator may return memory whose address it has kept.
        if func.namespace == "aten" and not is_capturing:
            self.add(storages([result]) - storages(given))
        return result

    def add(self, new: Collection[UntypedStorage]) -> None:
        """Each moves, so nothing may know its address yet."""
        for storage in new:
            end = storage.nbytes()
            fits = 0 < end <= _MOST_HELD_BYTES  # a larger one may have no room to move
            if fits and storage.device.type == self._device.type and storage.resizable():
                if self._held_bytes + end > _MOST_HELD_BYTES:
                    self.were_written()
                bytes_of(storage.resize_(end + _BAND_BYTES))[end:].fill_(_FILL)
                self._ends[storage] = end
                self._held_bytes += storage.nbytes()

    def were_written(self) -> bool:
        """Reads the bands, and lets their tensors go."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # they may be on other streams
        bands = [bytes_of(storage)[end:] for storage, end in self._ends.items()]
        if bands := [band for band in bands if len(band) == _BAND_BYTES]:
            self._was_written |= bool((torch.stack(bands) != _FILL).any())
        self._ends, self._held_bytes = {}, 0
        return self._was_written


def _extent(x: Tensor) -> int:
    """The bytes of its storage up to its last element."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return (int(x.storage_offset()) + last + 1) * x.element_size() if x.numel() else 0
