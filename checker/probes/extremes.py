"""Inputs far from unit scale, where a formula that is right can overflow or cancel."""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor

from fusedserve.models.base.precision import LEVELS

from ..cases.inputs import Style
from ..evidence import Evidence
from ..judge.cudnn import cudnn_in_float32
from ..report import Failure, Kind, with_cause
from ..study import Study
from ..subject.candidate import Candidate, Mismatch
from ..subject.guard import Raised
from .diagnosis import compare_at, explained
from .ill_conditioned import misses_float32
from .shrinking import Shown

_CAUSES = {
    Kind.EXTREME_SCALE: "It takes that scale to show, as when a value overflows or is absorbed.",
    Kind.EXTREME_OFFSET: "It takes that offset to show, as when a value overflows or cancels.",
}


def probe_scales(study: Study, candidate: Candidate) -> Evidence:
    styles = (replace(study.style, scale=2.0**power) for power in (7, -10, 17, -20))
    return _probe(study, candidate, Kind.EXTREME_SCALE, styles)


def probe_offsets(study: Study, candidate: Candidate) -> Evidence:
    styles = (replace(study.plain_style, offset=offset) for offset in (256.0, -256.0))
    return _probe(study, candidate, Kind.EXTREME_OFFSET, styles)


def _probe(study: Study, candidate: Candidate, kind: Kind, styles: Iterable[Style]) -> Evidence:
    try:
        for style in styles:
            if case := study.usable_case(candidate, style, extreme=True):
                candidate.expect(case)
    except Raised as raised:
        candidate.renew()
        raise Failure(replace(raised.finding, kind=kind)) from None
    except Mismatch as mismatch:
        raise _named(study, candidate, kind, mismatch) from None
    return Evidence(looked_for=[kind])


def _named(study: Study, candidate: Candidate, kind: Kind, mismatch: Mismatch) -> Failure:
    got = mismatch.got.clone()
    cause = explained(study, candidate, mismatch)
    if not isinstance(cause, Shown):
        return cause
    if kind is Kind.EXTREME_SCALE and _is_float16(study, candidate, mismatch, got):
        why = "Float16 explains that, and it also rounds at ordinary scales."
        finding = with_cause(cause.finding, Kind.REDUCED_PRECISION, why, precision="fp16")
    else:
        finding = with_cause(cause.finding, kind, _CAUSES[kind])
    return Shown(finding, cause.case, cause.weights, cause.fault)


@cudnn_in_float32()
def _is_float16(study: Study, candidate: Candidate, mismatch: Mismatch, got: Tensor) -> bool:
    """Float16's tolerance excuses much at these scales, so it must also round in a plain case."""
    if LEVELS.index(study.standard.precision.level) >= LEVELS.index("fp16"):
        return False
    if not compare_at("fp16", candidate, mismatch.case, got).passed:
        return False
    return misses_float32(study, candidate, study.working_case(candidate))
