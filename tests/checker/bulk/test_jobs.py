"""Checks that run side by side."""

from itertools import groupby
from unittest import mock

import pytest

from fusedserve.checker.bulk import jobs
from fusedserve.checker.bulk.jobs import Machine, run_all
from fusedserve.checker.isolation import report_on
from fusedserve.checker.run import Order
from fusedserve.models.config.entries import PairEntry

from cases import DEVICE
from checks import CPU, outcome, overriding, start_fork_server, stateless, write_pair

pytestmark = pytest.mark.slow

DOUBLE = stateless("x * 2", "torch.rand(4, 8)")
RIGHT = overriding("return x + x")


def outcomes(folder, candidates, machine, reference=DOUBLE, device=CPU, **options):
    """In the order in which they ended."""
    start_fork_server()
    orders = []
    for name, source in candidates.items():
        entry = PairEntry(**write_pair(folder / name, reference, source), own_size=True)
        orders.append(Order(name, entry, device, 60, **options))
    done = run_all(orders, machine)
    return [(order.name, outcome(report_on(order, end.log))) for order, end, _ in done]


def on_its_first_run(folder, statement):
    mark = str(folder / "has run")
    return f"if not os.path.exists({mark!r}):\n    os.mkdir({mark!r})\n    {statement}\n{RIGHT}"


@pytest.mark.parametrize(
    "statement",
    [
        "raise torch.OutOfMemoryError('CUDA out of memory.')",
        "raise RuntimeError('CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)')",
        "os.kill(os.getpid(), 9)",
    ],
)
def test_a_lack_of_memory_among_others_is_no_verdict(tmp_path, statement):
    candidates = {"short": on_its_first_run(tmp_path, statement), "other": "1 / 0"}
    assert outcomes(tmp_path, candidates, Machine(2)) == [("other", "error"), ("short", "passed")]


def test_those_that_lack_memory_run_again_beside_ever_fewer(tmp_path):
    start_fork_server()
    entry = PairEntry(**write_pair(tmp_path, DOUBLE, "raise MemoryError"), own_size=True)
    with mock.patch.object(jobs, "Child", side_effect=jobs.Child) as child:
        done = list(run_all([Order(name, entry, CPU, 60) for name in "abcdef"], Machine(6)))
    assert [call.args[0].jobs for call in child.call_args_list] == [6] * 6 + [2] * 6 + [1] * 6
    assert sorted(each.order.name for each in done) == list("abcdef")


def test_the_largest_job_makes_way_before_the_host_runs_out(tmp_path):
    mark = str(tmp_path / "was repeated")
    large = on_its_first_run(tmp_path, "held = torch.ones(2**28); time.sleep(600)")
    # The small one goes on only once the large one is gone.
    small = (
        f"import fcntl\nwhile not os.path.exists({mark!r}): time.sleep(0.05)\n"
        f"fcntl.flock(open({mark!r}), fcntl.LOCK_EX)\n1 / 0"
    )
    large = (
        f"import fcntl\nlock = open({mark!r} + '.new', 'w')\nfcntl.flock(lock, fcntl.LOCK_EX)\n"
        f"os.rename(lock.name, {mark!r})\n{large}"
    )
    ended = outcomes(tmp_path, {"large": large, "small": small}, Machine(2, 1.6 * 2**30))
    assert ended == [("small", "error"), ("large", "passed")]


def test_nothing_else_runs_while_one_is_timed(tmp_path):
    body = f"""
        import traceback
        frames = traceback.walk_stack(None)
        timed = any(frame.f_code.co_name == "measure_speed" for frame, _ in frames)
        with open({str(tmp_path / "calls")!r}, "a") as calls:
            print(os.getpid(), timed, file=calls)
        time.sleep(PAUSE)
        return x + x
    """
    pauses = {"first": 0.001, "second": 0.002, "slow": 0.03}
    candidates = {name: f"PAUSE = {pause}\n{overriding(body)}" for name, pause in pauses.items()}
    ended = outcomes(tmp_path, candidates, Machine(3), times=True)
    assert dict(ended) == dict.fromkeys(pauses, "passed")
    stretches = [call for call, _ in groupby((tmp_path / "calls").read_text().splitlines())]
    assert sum(call.endswith("True") for call in stretches) == 3


def test_the_others_go_on_while_a_build_holds_up_a_timing(tmp_path):
    """The build ends only once a third job has got on, after the first was ready to be timed."""
    ready, called = tmp_path / "ready to be timed", tmp_path / "was called"
    wait_for = "while not os.path.exists({!r}): time.sleep(0.05)\n".format
    marking = overriding(f"open({str(called)!r}, 'a').close()\nreturn x + x")
    candidates = {
        "first": RIGHT,
        "build": wait_for(str(called)) + RIGHT,
        "third": wait_for(str(ready)) + marking,
    }
    machine = Machine(3, progress=lambda _, about: about == "timing" and ready.touch())
    ended = outcomes(tmp_path, candidates, machine, times=True)
    assert dict(ended) == dict.fromkeys(candidates, "passed")


def test_a_free_place_is_filled_while_a_build_holds_up_a_timing(tmp_path):
    ready, started = tmp_path / "ready to be timed", tmp_path / "has started"
    wait_for = "while not os.path.exists({!r}): time.sleep(0.05)\n".format
    candidates = {
        "first": RIGHT,
        "build": wait_for(str(started)) + RIGHT,
        "broken": wait_for(str(ready)) + "1 / 0",
        "last": f"open({str(started)!r}, 'a').close()\n{RIGHT}",
    }
    machine = Machine(3, progress=lambda _, about: about == "timing" and ready.touch())
    ended = outcomes(tmp_path, candidates, machine, times=True)
    assert dict(ended) == dict.fromkeys(candidates, "passed") | {"broken": "error"}


@pytest.mark.gpu
def test_jobs_that_do_not_fit_the_card_together(tmp_path):
    """Each shrinks its share to that of a card of 2 GiB, so that other tests can use the rest."""
    greedy = (
        "share = torch.cuda.get_per_process_memory_fraction()\n"
        "torch.cuda.set_per_process_memory_fraction(share * 2**31 / torch.cuda.mem_get_info()[1])\n"
        "held = torch.empty(2**30, dtype=torch.uint8, device='cuda')"
    )
    candidates = dict.fromkeys("ab", f"{greedy}\n{RIGHT}")
    with mock.patch.object(jobs, "Child", side_effect=jobs.Child) as child:
        ended = outcomes(tmp_path, candidates, Machine(2), device=DEVICE, times=True)
    assert dict(ended) == {"a": "passed", "b": "passed"}
    assert [call.args[0].jobs for call in child.call_args_list] == [2, 2, 1, 1]
