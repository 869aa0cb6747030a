"""The time and the memory of a candidate that has passed, at its own size, with stock weights."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fusedserve.models.signature import named_outputs

from .cold_timing import cold_ms
from .evidence import Evidence
from .judge.outputs import tensors_in
from .judge.timing import Entrant, warm_ms_in_turns
from .peak_memory import peak_bytes
from .report import Timing
from .study import Study
from .subject.candidate import Candidate
from .subject.guard import forbid_eager_fallback, require_plain

_SECONDS_ON_A_CPU, _SECONDS_ON_A_GPU = 0.3, 0.1  # for each figure. A GPU's times vary less
_LEAST_COLD_RUNS, _MOST_COLD_RUNS = 3, 25
_LEAST_MS = 1e-6
_ABOUT = "timing the candidate"


class _Cost(NamedTuple):
    warm_ms: float
    cold_ms: float | None
    peak_bytes: int


def measure_speed(
    study: Study,
    candidate: Candidate,
    compiles: bool,
    alone: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Iterator[Evidence]:
    """`alone` keeps other checks off the device."""
    candidate.load(study.stock)
    device, inputs = study.problem.device, study.maker.example(0)
    marked = [inputs[position] for position in study.maker.continuous()]
    wanted = named_outputs(study.reference(*study.standard.for_one_run(inputs)))
    dense = {name for name, output in wanted.items() if output.is_contiguous()}
    del wanted
    seconds = _SECONDS_ON_A_GPU if device.type == "cuda" else _SECONDS_ON_A_CPU

    def finished(name: str, output: Tensor) -> Tensor:
        if type(output) is not Tensor:
            require_plain(output, _ABOUT)
        # A view leaves its copying to the reader, where the reference has done it.
        return output.resolve_neg().contiguous() if name in dense else output

    def mark() -> None:
        """No input comes twice, or remembering the last output would be the fastest kernel."""
        for x in marked:
            corner = x[(0,) * x.dim()]
            corner.copy_(corner.nextafter(corner.new_tensor(math.inf)))

    def call(model: Callable[..., object]) -> list[Tensor]:
        return [finished(*each) for each in named_outputs(model(*inputs)).items()]

    def costs(*entrants: Entrant) -> list[_Cost]:
        times = warm_ms_in_turns(entrants, device, seconds, mark)
        return [cost(*each) for each in zip(entrants, times, strict=True)]

    def cost(entrant: Entrant, warm: float) -> _Cost:
        warm, cold = max(warm, _LEAST_MS), None
        with entrant.setting():
            if device.type == "cuda":
                runs = min(max(int(1000 * seconds / warm), _LEAST_COLD_RUNS), _MOST_COLD_RUNS)
                cold = max(statistics.median(cold_ms([entrant.call] * runs, mark)), _LEAST_MS)
            mark()
            return _Cost(warm, cold, peak_bytes(entrant.call, device))

    with alone():
        ours, eager = costs(
            Entrant(lambda: call(candidate.module), lambda: candidate.guard(_ABOUT)),
            Entrant(lambda: call(study.reference)),
        )
    timing = Timing(
        shapes=[tuple(x.shape) for x in tensors_in(inputs)],
        candidate_ms=ours.warm_ms,
        eager_ms=eager.warm_ms,
        speedup_over_eager=eager.warm_ms / ours.warm_ms,
        cold_candidate_ms=ours.cold_ms,
        cold_eager_ms=eager.cold_ms,
        cold_speedup_over_eager=_cold_speedup(ours, eager),
        candidate_peak_bytes=ours.peak_bytes,
        eager_peak_bytes=eager.peak_bytes,
    )
    yield Evidence(timing=timing)
    if compiles:
        candidate.guard.progress("timing torch.compile", False)
        model = torch.compile(study.reference, dynamic=False)
        forbid_eager_fallback()
        model(*inputs)
        with alone():
            [compiled] = costs(Entrant(lambda: call(model)))
        timing = replace(
            timing,
            compiled_ms=compiled.warm_ms,
            speedup_over_compiled=compiled.warm_ms / ours.warm_ms,
            cold_compiled_ms=compiled.cold_ms,
            cold_speedup_over_compiled=_cold_speedup(ours, compiled),
            compiled_peak_bytes=compiled.peak_bytes,
        )
        yield Evidence(timing=timing)


def _cold_speedup(ours: _Cost, other: _Cost) -> float | None:
    return other.cold_ms / ours.cold_ms if ours.cold_ms and other.cold_ms else None
