"""Try the candidate at the other sizes that its reference takes."""

from collections.abc import Mapping
from dataclasses import replace

from fusedserve.models.signature import BATCH

from ..cases.case import Case
from ..cases.running import output_of, takes
from ..cases.sizes import Sizes
from ..evidence import Evidence
from ..report import Failure, Finding, Kind, Severity
from ..study import Study
from ..subject.candidate import Candidate, Mismatch
from ..subject.guard import Raised
from .diagnosis import diagnose
from .overrun import reads_past_an_input
from .stray_writes import find_stray_write
from .unwritten_output import find_unwritten

_FEW_SAMPLES = 2
_OVERRUN = "It reads past the end of an input: its output changes with the memory that follows."
_HINT = "If it is meant for one size it should raise at others, or be checked with --own-size."


def probe_slow_batch(study: Study, candidate: Candidate) -> Evidence:
    """Finds out whether the other probes can run on small cases."""
    sizes = study.sizes
    try:
        if sizes.small:
            _try(study, candidate, sizes.working())
    except Raised:
        sizes = replace(sizes, small={})
        candidate.renew()
    return _evidence(study, _try_each(study, candidate, sizes, list(sizes.working_batch())))


def probe(study: Study, candidate: Candidate) -> Evidence:
    if study.own_size:
        return Evidence(own_size_only=True)
    candidate.renew()
    names = [name for name in study.sizes.own if name not in study.sizes.working_batch()]
    sizes = _try_each(study, candidate, study.sizes, names)
    varied = {name: others for name in sizes.own if (others := sizes.others(name))}
    for pick in (min, max) if len(varied) > 1 else ():
        together = {name: pick(others) for name, others in varied.items()}
        try:
            _try(study, candidate, together | sizes.working_batch())
        except Raised as raised:
            if varied.keys() <= sizes.declared:
                raise _refuses_declared(raised) from None
            found = (name for name in sizes.own if name not in sizes.declared)
            sizes = sizes.fixing(*found, because=_refuses(raised))
            candidate.renew()
            break
    _try_the_largest(study, candidate, sizes)
    known = _evidence(study, sizes)
    return replace(known, looked_for=[Kind.OTHER_SIZE], own_size_only=not sizes.own)


def _evidence(study: Study, sizes: Sizes) -> Evidence:
    return Evidence(sizes=sizes, notes=sizes.frozen[len(study.sizes.frozen) :])


def _try_each(study: Study, candidate: Candidate, sizes: Sizes, names: list[str]) -> Sizes:
    """Fixes each axis at which it raises, unless that is declared. A wrong output is a failure."""
    fixed: dict[str, list[str]] = {}  # by cause
    left = sizes
    for name in names:
        # A long axis is costly, and its batch is not the point.
        few = {BATCH: min(left.own[BATCH], _FEW_SAMPLES)} if BATCH in left.own else {}
        trials = [left.working() | {name: size} for size in left.others(name)]
        trials += [left.working() | few | {name: size} for size in left.ends(name)]
        is_shown, cause = study.problem.alone, None
        for trial in trials:  # it may raise at one size, and be wrong at the next
            try:
                is_shown |= _try(study, candidate, trial)
            except Raised as raised:
                if name in sizes.declared:
                    raise _refuses_declared(raised) from None
                cause = cause or _refuses(raised)
                candidate.renew()
        if not (cause or is_shown):
            cause = "No case at another size was informative."
        if cause:
            fixed.setdefault(cause, []).append(name)
            left = left.fixing(name)
    for cause, group in fixed.items():
        sizes = sizes.fixing(*group, because=cause)
    return sizes


def _try_the_largest(study: Study, candidate: Candidate, sizes: Sizes) -> None:
    """All declared sizes at once. Of independent samples, the last few stand for the rest."""
    largest = {name: size for name, size in study.maker.largest.items() if name in sizes.own}
    if len(largest) < 2:
        return
    case = study.case(candidate, study.style, sizes.working() | largest)
    inputs, cut = case.inputs, study.standard.cut
    if cut and (length := cut.length(inputs)) > _FEW_SAMPLES:
        case = case._replace(rows=(rows := slice(length - _FEW_SAMPLES, length)))
        inputs = cut.of_inputs(inputs, rows)
    if output_of(study.reference, inputs) is not None:
        try:
            candidate.expect(case)
        except Raised as raised:
            raise _refuses_declared(raised) from None
        except Mismatch as mismatch:
            raise _at_another_size(diagnose(study, candidate, mismatch)) from None


def _refuses(raised: Raised) -> str:
    return f"Only the candidate can free that. {raised.finding.message}"


def _refuses_declared(raised: Raised) -> Failure:
    hint = "The configuration declares that size: lower it in `sizes`, or fix the axis in `shape`."
    return Failure(replace(raised.finding, message=f"{raised.finding.message} {hint}"))


def _try(study: Study, candidate: Candidate, sizes: Mapping[str, int]) -> bool:
    """Says whether the case was informative."""
    case = study.case(candidate, study.style, sizes)
    if not takes(study.reference, case.inputs, study.standard.changes_inputs):
        return False
    try:
        comparison = candidate.expect(case)
        if not (finding := find_unwritten(candidate, case) or _stray_write(study, candidate, case)):
            return comparison.informative
    except Raised:
        raise
    except Mismatch as mismatch:
        finding = diagnose(study, candidate, mismatch)
    except Failure as failure:
        finding = failure.finding
    is_fault = finding.severity is Severity.ERROR and finding.kind is not Kind.CRASH
    if is_fault and reads_past_an_input(study, candidate, case):
        finding = replace(finding, kind=Kind.WRONG, message=_OVERRUN)
    elif finding.kind in (Kind.CHANGED_INPUT, Kind.VARIES):  # as when the write hits a neighbour
        finding = _stray_write(study, candidate, case) or finding
    raise _at_another_size(finding)


def _stray_write(study: Study, candidate: Candidate, case: Case) -> Finding | None:
    return None if study.problem.alone else find_stray_write(candidate, case)


def _at_another_size(finding: Finding) -> Failure:
    if finding.kind in (Kind.WRONG, Kind.UNWRITTEN_OUTPUT, Kind.CRASH):
        kind = Kind.OTHER_SIZE if finding.kind is Kind.WRONG else finding.kind
        finding = replace(finding, kind=kind, message=f"{finding.message} {_HINT}")
    return Failure(finding)
