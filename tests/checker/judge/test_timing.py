"""Two calls are timed in turns, on a clock that only they advance."""

import contextlib
from types import SimpleNamespace

import pytest

from fusedserve.checker.judge import timing
from fusedserve.checker.judge.timing import Entrant, warm_ms_in_turns

from checks import CPU


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(timing, "time", clock)
    return clock


def taking(clock, seconds):
    def call():
        clock.now += seconds()

    return call


def test_a_slow_spell_of_the_host_costs_neither(clock):
    call = taking(clock, lambda: 0.002 if clock.now < 0.15 else 0.001)
    times = warm_ms_in_turns([Entrant(call), Entrant(call)], CPU, 0.1, lambda: None)
    assert times == pytest.approx([1, 1])


def test_a_slow_call_takes_one_turn_and_leaves_the_other_its_time(clock):
    slow, fast = (Entrant(taking(clock, lambda s=s: s)) for s in (2.0, 0.001))
    assert warm_ms_in_turns([slow, fast], CPU, 0.1, lambda: None) == pytest.approx([2000, 1])
    assert clock.now == pytest.approx(2.1, abs=0.003)


def test_a_setting_holds_for_its_own_call_alone_and_is_not_timed(clock):
    is_set = False

    @contextlib.contextmanager
    def setting():
        nonlocal is_set
        is_set, clock.now = True, clock.now + 5
        yield
        is_set = False

    call = taking(clock, lambda: 0.003 if is_set else 0.001)
    other = taking(clock, lambda: 0.001 if is_set else 0.004)
    times = warm_ms_in_turns([Entrant(call, setting), Entrant(other)], CPU, 0.1, lambda: None)
    assert times == pytest.approx([3, 4])
