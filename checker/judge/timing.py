"""Warm device time of a call."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

Call = Callable[[], object]

_TURNS = 5


class Entrant(NamedTuple):
    call: Call
    setting: Callable[[], AbstractContextManager[None]] = nullcontext  # is entered untimed


def warm_ms(call: Call, device: torch.device, prepare: Call = lambda: None) -> float:
    """The fastest of a few runs, since other requests may share the device.

    `prepare` runs before each, and is not timed.
    """

    def timed(clock: Callable[[Call], float]) -> float:
        prepare()
        return clock(call)

    if device.type != "cuda":
        first = timed(host_ms)
        # In a run this long, first-call costs no longer show.
        return first if first > 1000 else min(first, timed(host_ms))
    call()
    return min(timed(_device_ms) for _ in range(3))


def warm_ms_in_turns(
    entrants: Sequence[Entrant], device: torch.device, seconds: float, prepare: Call
) -> list[float]:
    """Each runs for about `seconds`. They take turns, so a slow spell of the host meets all."""
    best, spent = [math.inf] * len(entrants), [0.0] * len(entrants)
    for turn in range(1, _TURNS + 1):
        due = seconds * turn / _TURNS
        for index, (call, setting) in enumerate(entrants):
            with setting() if spent[index] < due else nullcontext():
                while spent[index] < due:
                    start = time.monotonic()
                    best[index] = min(best[index], warm_ms(call, device, prepare))
                    spent[index] += time.monotonic() - start
    return best


def host_ms(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1000


def _device_ms(call: Call) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
