"""One check from start to end, inside the child process."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from fusedserve.models.config.entries import BuiltInEntry, Entry, PairEntry
from fusedserve.models.config.specs import configured_spec
from fusedserve.models.weights import State

from .cases.sizes import Sizes
from .contract import Contract, Route, Transfer
from .evidence import Evidence, build_report, found, merged, record
from .examination import examine
from .judge.pieces import sample
from .loading import Build, load, load_reference, read_checkpoint
from .replay import as_served, replay
from .report import Failure, Inconclusive, Kind, Misuse
from .sanitizer import Exercise, sanitize
from .saved_cases import read_case
from .selfcheck import SelfCheckError, build_checked
from .speed import measure_speed
from .study import Study, Traits, first_look, study_reference
from .subject import files
from .subject.candidate import Candidate
from .subject.deferred_copies import DeferredCopies
from .subject.guard import Guard, Progress
from .subject.initialisers import KnownDraws
from .subject.loans import Loans
from .verdicts import Memo

_LEAST_OWN_STEP_SECONDS = 60  # a short limit is meant for the candidate, not for starting CUDA
_SHARE_FOR_THE_SANITIZER = 0.9  # of a step's time, so that it is stopped before the check is
_PATH_ON_A_GPU = "What it does on a GPU. Its code asks which device it is on, and this is a CPU."

Log = list[Evidence]
Alone = Callable[[], AbstractContextManager[None]]  # pauses the other jobs


@dataclass(frozen=True)
class Order:
    name: str
    entry: Entry
    device: torch.device
    timeout: float  # for each step
    times: bool = False
    compiles: bool = False
    case: Path | None = None  # replay this, and nothing else
    remember: bool = False  # a pass, for the server
    sanitizes: bool = False
    jobs: int = 1  # the checks that share the machine, this one included
    studies_only: bool = False
    traits: Traits | None = None  # of the reference, if another process has studied it

    @property
    def own_step_timeout(self) -> float:
        """For a step that is not the candidate's code."""
        return max(self.timeout, _LEAST_OWN_STEP_SECONDS)


class _Attempt(NamedTuple):
    study: Study
    candidate: Candidate
    conclusion: Evidence  # not yet in the log


@torch.no_grad()
def run_study(order: Order, progress: Progress) -> Traits | None:
    """Of the reference alone. Raises Inconclusive or Misuse if no candidate can be checked."""
    _set_up(order)
    first = load_reference(order.name, order.entry, Guard(order.device, progress))
    return _study(order, first, progress).traits


@torch.no_grad()
def run_check(order: Order, log: Log, progress: Progress, alone: Alone = nullcontext) -> None:
    """Adds to `log` as it goes, so that a crash loses nothing but the step that it ends."""
    _set_up(order)
    memo = None
    if isinstance(order.entry, PairEntry):
        log.append(Evidence(source_digest=files.digest(order.entry)))
        memo = Memo(order.entry, order.device) if order.remember and not order.case else None
    guard = Guard(order.device, progress)
    try:
        study, candidate, conclusion = (
            _replay(order, order.case, guard, log) if order.case else _check(order, guard, log)
        )
    except (Failure, Inconclusive, SelfCheckError) as cause:
        log.append(_stopped_by(cause))
        return
    log += [conclusion, Evidence(comparisons=candidate.comparisons)]
    if order.sanitizes and not conclusion.reason:
        for evidence in _sanitize(order, study, candidate, merged(log).contract):
            log.append(evidence)
    if order.times and not study.problem.alone and build_report(order.name, "", log):
        is_compiled = isinstance(order.entry, PairEntry) and order.entry.compile
        compiles = order.compiles and not is_compiled  # or it would be timed against itself
        try:
            for evidence in measure_speed(study, candidate, compiles, alone):
                log.append(evidence)
        except Failure as failure:
            log.append(found(failure.finding))
    if memo:
        progress("remembering the verdict", False)
        memo.keep(build_report(order.name, str(order.device), log), study, candidate.module)


def _set_up(order: Order) -> None:
    if order.device.type == "cuda":
        torch.cuda.set_device(order.device)
    if isinstance(order.entry, PairEntry) and order.entry.precision == "strict":
        torch.backends.cudnn.allow_tf32 = False


def _check(order: Order, guard: Guard, log: Log) -> _Attempt:
    if isinstance(order.entry, BuiltInEntry):
        guard.progress("the start-up self-check", True)
        log.append(_self_check(order.name, order.entry, order.device))
    first, build = load(order.name, order.entry, guard)
    candidate_file = order.entry.candidate if isinstance(order.entry, PairEntry) else None
    if order.device.type == "cpu" and candidate_file and files.asks_for_its_device(candidate_file):
        log.append(Evidence(untested=[_PATH_ON_A_GPU]))
    start = len(log)
    attempt = _attempt(order, first, build, guard, log)
    if not _may_need_training_mode(order.entry, attempt):
        return attempt
    in_evaluation, log[start:] = log[start:], []
    try:
        return _pass_in_training(order, attempt.study, build, guard.progress, log)
    except (Inconclusive, Misuse) as cause:
        note = f"It does not pass in training mode either: {cause}"
        log[start:] = [*in_evaluation, Evidence(notes=[note])]
        return attempt


def _pass_in_training(
    order: Order, study: Study, build: Build, progress: Progress, log: Log
) -> _Attempt:
    """Raises if it is wrong there too."""
    first = first_look(replace(study.problem, training=True), study.standard.precision)
    guard = Guard(order.device, progress)
    order = replace(order, traits=None)
    attempt = _attempt(order, replace(first, own_size=study.own_size), build, guard, log)
    conclusion = attempt.conclusion
    wrong = next((finding for finding in conclusion.findings if finding.kind is Kind.WRONG), None)
    if wrong or conclusion.reason:
        raise Inconclusive(wrong or conclusion.reason)
    note = (
        "It matches the reference only in training mode, where BatchNorm uses the batch's "
        "own statistics. It was checked, and would be served, in that mode."
    )
    log.append(Evidence(notes=[note]))
    return attempt


def _sanitize(
    order: Order, study: Study, candidate: Candidate, contract: Contract | None
) -> Iterator[Evidence]:
    """In the mode and at the sizes that it was checked in."""
    sizes = study.sizes.fixing(*study.sizes.own) if study.own_size else study.sizes
    if contract:
        sizes = Sizes(contract.ports, contract.own_sizes, contract.largest_sizes)
    entry = order.entry
    if isinstance(entry, PairEntry):
        entry = entry.model_copy(update={"training": study.problem.training})
    exercise = Exercise(order.name, entry, order.device, candidate.transfer, study.style, sizes)
    limit = _SHARE_FOR_THE_SANITIZER * order.own_step_timeout
    return sanitize(exercise, limit, candidate.guard.progress)


def _self_check(name: str, entry: BuiltInEntry, device: torch.device) -> Evidence:
    spec = configured_spec(name, entry)
    checked = build_checked(spec, device, entry.backend, entry.weights, fall_back=False)
    choice = checked.fused.choice()
    note = f"It runs on the {choice.backend} backend: {choice.reason}."
    return Evidence(self_check_cases=checked.self_check.cases, notes=[note])


def _study(order: Order, first: Study, progress: Progress) -> Study:
    first = replace(first, checkpoint=read_checkpoint(order.name, order.entry, first))
    return study_reference(first, progress, order.traits)


def _attempt(order: Order, first: Study, build: Build, guard: Guard, log: Log) -> _Attempt:
    study = _study(order, first, guard.progress)
    candidate = _candidate(study, build, guard)
    return _Attempt(study, candidate, record(examine(study, candidate), log, _allowed(order.entry)))


def _replay(order: Order, path: Path, guard: Guard, log: Log) -> _Attempt:
    saved = read_case(path)
    first, build = load(order.name, order.entry, guard)
    study = as_served(order.name, order.entry, first)
    candidate = _candidate(study, build, guard)
    steps = replay(order.entry, study, candidate, saved)
    return _Attempt(study, candidate, record(steps, log, _allowed(order.entry)))


def _candidate(study: Study, build: Build, guard: Guard) -> Candidate:
    draws = KnownDraws(study.stock.state)
    guard.loans = loans = Loans(study.reference)

    def construct(transfer: Transfer, state: State, seed: int) -> nn.Module:
        # Only on this route does nothing come of what the constructor reads of its weights.
        defers = transfer.route is Route.STATE_DICT and bool(state)
        copies = DeferredCopies([*study.stock.state.values(), *state.values()])
        problem = study.problem
        if study.weights_wait_on_host:
            lend = functools.partial(loans.lend, state=state, values_of=copies.values_of)
            problem = replace(problem, before_moving=lend)
        with draws.reused(), copies if defers else nullcontext():
            return build(problem, transfer, state, seed)

    return Candidate(construct, study.reference, study.standard, guard)


def _allowed(entry: Entry) -> tuple[str, ...]:
    return entry.allow if isinstance(entry, PairEntry) else ()


def _stopped_by(cause: Failure | Inconclusive | SelfCheckError) -> Evidence:
    finding = None if isinstance(cause, Inconclusive) else cause.finding
    return found(finding) if finding else Evidence(reason=str(cause))


def _may_need_training_mode(entry: Entry, attempt: _Attempt) -> bool:
    """Whether the reference keeps running statistics, and the candidate acts as if it did not.

    KernelBench never calls eval(), so kernels written for it use the batch's statistics.
    """
    study, candidate, conclusion = attempt
    is_free = isinstance(entry, PairEntry) and entry.training is None and not entry.weights
    is_wrong = any(finding.kind is Kind.WRONG for finding in conclusion.findings)
    if not (is_free and is_wrong and any(k.endswith("running_mean") for k in study.variable_keys)):
        return False
    case = study.case(candidate, study.plain_style, {})
    try:
        candidate.renew()
        in_evaluation = sample(candidate.call(case)).clone()
        candidate.module.train()
        return torch.allclose(sample(candidate.call(case)), in_evaluation, rtol=1e-3, atol=1e-3)
    except Failure:
        return False
