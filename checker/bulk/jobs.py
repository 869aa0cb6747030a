"""Run checks side by side, so that none spoils another's timing or takes its memory."""

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

from ..child import End
from ..evidence import merged
from ..isolation import Child
from ..report import Misuse
from ..run import Order

_WATCH_SECONDS = 0.2  # between looks at the memory
_LONG_STEP_SECONDS = 0.5
_FEWER_JOBS = 3  # so many times fewer, in each round after the first
_HOST_SHARE = 0.7  # the rest is for compilers, and for what is allocated between two looks
# As PyTorch, CUDA's libraries, C++ and the kernel's out-of-memory killer put it.
_LACK_OF_MEMORY = re.compile(
    r"out ?of ?memory|MemoryError|allocate memory|not enough memory|ALLOC(ATION)?_FAILED|bad_alloc"
    r"|SIGKILL|Killed signal",
    re.IGNORECASE,
)


class Done(NamedTuple):
    order: Order
    end: End | Misuse
    seconds: float


@dataclass(frozen=True)
class Machine:
    jobs: int = 1
    host_bytes: float = float("inf")
    progress: Callable[[Order, str], None] = lambda *_: None


def run_all(orders: Sequence[Order], machine: Machine) -> Generator[Done, None, None]:
    """Each as it ends. One that may have lacked memory runs again at the end, beside fewer others.

    Closing the generator ends the checks that are still running.
    """
    jobs, again = min(machine.jobs, len(orders)), []
    with contextlib.closing(_run(orders, replace(machine, jobs=jobs))) as together:
        for done in together:
            if jobs > 1 and _may_have_lacked_memory(done.end):
                again.append(done.order)
            else:
                yield done
    if again:
        yield from run_all(again, replace(machine, jobs=max(1, jobs // _FEWER_JOBS)))


def _run(orders: Sequence[Order], machine: Machine) -> Generator[Done, None, None]:
    waiting = deque(orders)
    running: dict[Child, tuple[Order, float]] = {}
    next_look = 0.0

    def finish(child: Child, end: End | Misuse) -> Done:
        child.close()
        order, start = running.pop(child)
        return Done(order, end, time.monotonic() - start)

    try:
        while waiting or running:
            if waiting and len(running) < machine.jobs and _may_go_on([*running]):
                order = waiting.popleft()
                try:
                    running[Child(replace(order, jobs=machine.jobs))] = order, time.monotonic()
                except Misuse as misuse:
                    yield Done(order, misuse, 0.0)
                continue
            _give_turns([*running])
            ready = wait([child.pipe for child in running], _WATCH_SECONDS)
            now = time.monotonic()
            for child in [*running]:
                if child.pipe in ready or (now > child.deadline and not child.step.waits):
                    if end := _advance(child):
                        yield finish(child, end)
                    else:
                        machine.progress(running[child][0], child.step.about)
            if len(running) > 1 and now > next_look:
                next_look = now + _WATCH_SECONDS
                held = {child: _private_bytes(child.step.pid) for child in running}
                if sum(held.values()) > _HOST_SHARE * machine.host_bytes:
                    largest = max(held, key=held.__getitem__)
                    yield finish(largest, End([], was_short_of_memory=True))
    finally:
        for child in running:
            child.stop()  # all at once, and even if Ctrl-C comes again
        for child in running:
            child.close()


def _advance(child: Child) -> End | Misuse | None:
    try:
        return child.advance()
    except Misuse as misuse:
        return misuse


def _give_turns(children: list[Child]) -> None:
    """A child that is to be timed goes on only once every other one waits."""
    timed = [child for child in children if child.step.alone]
    if timed and all(child.step.waits for child in children):
        timed[0].resume()
    elif _may_go_on(children):
        for child in children:
            if child.step.waits and not child.step.alone:
                child.resume()


def _may_go_on(children: list[Child]) -> bool:
    """Also while a long step holds up a timing, or builds would run one at a time."""
    busy = (child for child in children if not (child.step.waits or child.step.alone))
    is_held_up = any(child.step_seconds > _LONG_STEP_SECONDS for child in busy)
    return is_held_up or not any(child.step.alone for child in children)


def _private_bytes(pid: int | None) -> int:
    with contextlib.suppress(OSError):  # it has not yet started, or has ended, or there is no /proc
        _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
    return 0


def _may_have_lacked_memory(end: End | Misuse) -> bool:
    if isinstance(end, Misuse):
        return bool(_LACK_OF_MEMORY.search(str(end)))
    known = merged(end.log)
    said = [*(finding.message for finding in known.findings), *known.notes, *known.untested]
    return end.was_short_of_memory or any(map(_LACK_OF_MEMORY.search, [*said, known.reason or ""]))
