"""The child process's side of a check: it takes one order, and reports each step to the parent."""

import contextlib
import faulthandler
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusedserve.kernels.backends import BackendError
from fusedserve.kernels.cache import use_cache
from fusedserve.models.weights import WeightsError

from .evidence import Evidence, merged
from .report import Inconclusive, Misuse, brief
from .run import Log, Order, run_check, run_study
from .study import Traits

_SHARED_DEVICE_MEMORY = 0.8  # the rest is for each job's CUDA context
_NO_HOST_MEMORY = "DefaultCPUAllocator"  # which raises a plain RuntimeError
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


class Start(NamedTuple):
    order: Order
    environment: dict[str, str]
    folder: str
    import_path: list[str]


class Step(NamedTuple):
    """It has all that was learnt so far, which therefore outlives the child."""

    log: Log
    about: str
    by_candidate: bool
    pid: int | None = None
    waits: bool = False  # until the parent sends a message
    alone: bool = False  # no other job may run during it


class End(NamedTuple):
    log: Log
    was_short_of_memory: bool = False  # on the device, even if the check went on
    traits: Traits | None = None


def work(pipe: Connection) -> None:
    faulthandler.enable(2)
    with contextlib.suppress(OSError):  # if memory runs out, Linux is to end this and not a server
        Path("/proc/self/oom_score_adj").write_text("1000")
    with _exit_if_orphaned():
        start: Start = pipe.recv()
    os.environ.clear()
    os.environ.update(start.environment)
    os.chdir(start.folder)
    sys.path[:] = start.import_path
    use_cache(None)
    # NumPy warns of the overflows and NaNs that the check asks for.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
    _warn_once_for_each_line()
    reporter = _Reporter(start.order, pipe)
    reporter.send(_run(start.order, reporter))


def _warn_once_for_each_line() -> None:
    """Python forgets what it has shown when a filter changes, and a check makes many calls."""
    show, shown = warnings.showwarning, set()

    def show_once(message: Any, category: Any, filename: str, line: int, *rest: Any) -> None:
        if (category, filename, line) not in shown:
            shown.add((category, filename, line))
            show(message, category, filename, line, *rest)

    warnings.showwarning = show_once  # type: ignore[assignment]


@contextlib.contextmanager
def _exit_if_orphaned() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError):
        os._exit(1)


def _run(order: Order, reporter: "_Reporter") -> End | Misuse:
    log, traits, on_gpu = reporter.log, None, order.device.type == "cuda"
    try:
        reporter.take_share()
        if order.studies_only:
            traits = run_study(order, reporter.progress)
        else:
            run_check(order, log, reporter.progress, reporter.alone)
    except (Misuse, BackendError, WeightsError) as error:
        return Misuse(str(error))
    except Inconclusive as cause:
        log.append(Evidence(reason=str(cause)))
    except Exception as error:
        if merged(log).passed:
            log.append(Evidence(notes=[f"The timing is incomplete: {brief(error)}"]))
        else:
            log.append(Evidence(reason=_why_it_stopped(error, reporter.about)))
    was_short = on_gpu and bool(torch.cuda.memory_stats(order.device).get("num_ooms"))
    return End(log, was_short, traits)


def _why_it_stopped(error: Exception, about: str) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_HOST_MEMORY in str(error):
        return (
            f"The check ran out of memory at: {about}. {brief(error)} Stop whatever else uses "
            "the device, or make the inputs smaller."
        )
    frames = traceback.extract_tb(error.__traceback__)
    last = [f for f in frames if not f.filename.startswith(_TORCH_FOLDER)][-1]
    place = f"{Path(last.filename).name}, line {last.lineno}"
    return f"The check could not go on at: {about}. {place}, raised {brief(error)}"


class _Reporter:
    """Beside other jobs, the child waits at each step for the parent to let it go on."""

    def __init__(self, order: Order, pipe: Connection) -> None:
        self.log: Log = []
        self.about = "starting"
        self._order, self._pipe = order, pipe
        self._threads = torch.get_num_threads()
        self._is_alone = self._was_candidate = False

    def take_share(self) -> None:
        jobs, device = self._order.jobs, self._order.device
        if jobs > 1:
            torch.set_num_threads(max(1, self._threads // jobs))
            if device.type == "cuda":
                torch.cuda.set_per_process_memory_fraction(_SHARED_DEVICE_MEMORY / jobs, device)

    def progress(self, about: str, by_candidate: bool) -> None:
        # A pause just after the candidate's call would give deferred work the time to finish.
        has_returned, self._was_candidate = self._was_candidate and not by_candidate, by_candidate
        self._step(about, by_candidate, may_wait=not (has_returned or self._is_alone))

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """With every other job paused, and with all of the threads."""
        self._is_alone, share = True, torch.get_num_threads()
        self._step("timing", False, may_wait=True)
        torch.set_num_threads(self._threads if self._order.jobs > 1 else share)
        try:
            yield
        finally:
            self._is_alone = False
            torch.set_num_threads(share)

    def send(self, message: Step | End | Misuse) -> None:
        with _exit_if_orphaned():
            self._pipe.send(message)
            if isinstance(message, Step) and message.waits:
                self._pipe.recv()

    def _step(self, about: str, by_candidate: bool, may_wait: bool) -> None:
        self.about, waits = about, may_wait and self._order.jobs > 1
        if waits and torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError):  # the guard reports a broken context
                torch.cuda.synchronize(self._order.device)  # or its kernels would go on running
        self.send(Step(self.log, about, by_candidate, os.getpid(), waits, self._is_alone))
