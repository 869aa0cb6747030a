"""Name the cause of a mismatch."""

from dataclasses import replace

from torch import Tensor

from fusedserve.models.base.precision import LEVELS, Level, derived_precision

from ..cases.case import Case
from ..cases.search import middle_matrices
from ..judge.comparison import Comparison
from ..judge.oracle import measure
from ..report import Failure, Finding, Kind, with_cause
from ..study import Study
from ..subject.candidate import Candidate, Mismatch, identical, require_form
from ..subject.transfer import holds_half_types
from .approximation import outweighs_a_step, rule_out_approximation
from .first_call import AUTOTUNING
from .formulas import as_approximation
from .ill_conditioned import has_sums, is_exact_elsewhere, misses_float32, plain_like
from .shrinking import Shown, differing
from .unwritten_output import find_unwritten

_LEVEL_NAMES = {
    "default": "TF32 in convolutions",
    "tf32": "TF32 in every product",
    "fp16": "float16",
    "bf16": "bfloat16",
}
_MAGNIFIED = (
    "It is as exact as float32 in a plain case. It takes nearly equal values to show, as when a "
    "long sequential sum drifts or a one-pass variance cancels."
)
_EACH_TIME = "The same input gets another answer each time."
_ONCE = f"Later calls on the same input are far closer. That may be a race. {AUTOTUNING}"
_SAME_NOISE = 10  # the most that one draw of it is over the greatest of a few others
_PLAIN_DRAWS = 3  # a single output can round to nearly itself


def diagnose(study: Study, candidate: Candidate, mismatch: Mismatch) -> Finding:
    return explained(study, candidate, mismatch).finding


def explained(study: Study, candidate: Candidate, mismatch: Mismatch) -> Failure:
    """An extreme case is left to its probe to name, unless the candidate's output is unreliable."""
    case, weights, finding = mismatch.case, candidate.weights, mismatch.finding
    got = mismatch.got.clone()
    try:
        unreliable, is_noise = _as_unreliable(candidate, mismatch, got)
        if unreliable and not is_noise:
            return Failure(unreliable)
        # Atomic additions round anew in each call, and some cases magnify that like any rounding.
        if unreliable and not case.extreme:
            rounding = _as_rounding(study, candidate, mismatch, got)
            if not (rounding and rounding.kind is Kind.EXTREME_SCALE):
                return Failure(unreliable)
            finding = rounding
        elif not case.extreme:
            approximation = as_approximation(study, candidate, study.standard, mismatch, got)
            finding = approximation or _as_rounding(study, candidate, mismatch, got) or finding
    except Failure as clearer:
        return clearer
    return Shown(finding, case, weights, differing(candidate, study.standard, finding))


def compare_at(level: Level, candidate: Candidate, case: Case, got: Tensor) -> Comparison:
    standard = replace(candidate.standard, precision=derived_precision(level))
    return candidate.judge(case, standard).compare(got)


def _as_unreliable(
    candidate: Candidate, mismatch: Mismatch, got: Tensor
) -> tuple[Finding | None, bool]:
    """Also says whether it is noise: other calls give other outputs, which are about as far off."""
    case, judge, finding = mismatch.case, mismatch.judge, mismatch.finding
    if unwritten := find_unwritten(candidate, case, got):
        return unwritten, False

    def error_of(output: Tensor) -> float:
        return judge.oracle.distance(judge.oracle.split(output)).norm

    error, change, later_error = error_of(got), 0.0, 0.0
    for _ in range(3):
        again = require_form(case, candidate.call(case), judge)
        change = max(change, measure([again.double() - got.double()]).norm)
        later_error = max(later_error, error_of(again))
    is_noise = change > 0 and _SAME_NOISE * later_error > error
    if change > 0.5 * error > 0:
        return with_cause(finding, Kind.VARIES, _EACH_TIME if is_noise else _ONCE), is_noise
    candidate.renew()
    again = require_form(case, candidate.call(case), judge)
    # Just beyond the tolerance, the same error may pass next time: the judge draws new noise.
    is_same = _SAME_NOISE * error_of(again) > error if is_noise else identical((again,), (got,))
    if is_same or not judge.compare(again).passed:
        return None, False
    cause = "A new ModelNew is right, so earlier calls decide the answer."
    return with_cause(finding, Kind.CACHED, cause), False


def _as_rounding(
    study: Study, candidate: Candidate, mismatch: Mismatch, got: Tensor
) -> Finding | None:
    """Raises a Failure if the error is only as small as rounding, and not of its nature."""
    levels = LEVELS[LEVELS.index(study.standard.precision.level) + 1 :]
    results = ((level, compare_at(level, candidate, mismatch.case, got)) for level in levels)
    level, result = next(((level, r) for level, r in results if r.passed), (None, None))
    if not (level and result):
        return None
    # The rounding of weights that cannot be moved would last, as a wrong formula's error does.
    if candidate.takes_weights or (study.maker.continuous() and not holds_half_types(candidate)):
        _require_rounding(study, candidate, mismatch, got, level)
    # One ReLU that flips can hide a fault in a case, and after a concession no other would show it.
    if candidate.takes_weights and middle_matrices(study.reference):
        rule_out_approximation(study, candidate, plain_like(study, candidate, mismatch.case))
    if not result.informative:  # anything might pass there, so an informative case has its say
        candidate.load(study.weights)
        case = study.case(candidate, study.style, {})
        second = candidate.mismatch(case, candidate.run(case))
        if second and not compare_at(LEVELS[-1], candidate, second.case, second.got).passed:
            return None
    case = mismatch.case
    if is_exact_elsewhere(study, candidate, case):
        if level != "bf16" and has_sums(study, case):
            candidate.ill_conditioned.add(case.about)
            return with_cause(mismatch.finding, Kind.EXTREME_SCALE, _MAGNIFIED)
        if any((case.inputs[i] == 0).any() for i in study.maker.continuous()):
            return None  # ties and zeros make no type round, so it mishandles them
    cause = f"That is as accurate as {_LEVEL_NAMES[level]}."
    return with_cause(mismatch.finding, Kind.REDUCED_PRECISION, cause, precision=level)


def _require_rounding(
    study: Study, candidate: Candidate, mismatch: Mismatch, got: Tensor, level: Level
) -> None:
    """A value that moves by less than an ulp rounds as it did, and then rounding lasts too.

    Such an error is put down to rounding only if a plain case shows that the candidate rounds
    as coarsely.
    """
    would_last = outweighs_a_step(got, mismatch.judge)
    try:
        rule_out_approximation(study, candidate, mismatch.case)
    except Shown as lasting:
        if not would_last or lasting.finding.kind is not Kind.WRONG:
            raise
        for _ in range(_PLAIN_DRAWS):
            plain = plain_like(study, candidate, mismatch.case)
            if _rounds_like(level, study, candidate, plain):
                return rule_out_approximation(study, candidate, plain)
        raise


def _rounds_like(level: Level, study: Study, candidate: Candidate, case: Case) -> bool:
    if level != "bf16":  # the others all keep 11 bits
        return misses_float32(study, candidate, case)
    parts = candidate.parts(case, replace(study.standard, precision=derived_precision("fp16")))
    return not all(part.judge.compare(part.got).passed for part in parts)
