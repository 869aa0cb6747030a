"""Find the well-known approximation that explains an error, by putting it into the reference."""

from dataclasses import replace

from torch import Tensor

from ..judge.approximations import SHORT_CONSTANTS, SHORTENED, TANH, Approximating, Approximation
from ..judge.arithmetic import copies
from ..judge.comparison import Judge
from ..judge.standard import Standard
from ..report import Finding, Kind, with_cause
from ..study import Study
from ..subject.candidate import Candidate, Mismatch

_MOST_LEFT = 0.7  # of the error. What is left is the next finding
_MOST_LEFT_OF_FEW, _FEW_OUTPUTS = 0.05, 64  # which could come closer by chance
_MOST_CALLS = 32  # that are tried one by one
_BEYOND_CONSTANTS = 10  # times the effect of the crudest ones, an error has another cause

_Use = tuple[float, Approximation]  # with the error that it leaves


def as_approximation(
    study: Study, candidate: Candidate, standard: Standard, mismatch: Mismatch, got: Tensor
) -> Finding | None:
    case, oracle = mismatch.case, mismatch.judge.oracle
    with Approximating() as counter:
        study.reference(*copies(oracle.inputs[0]))
    error = _error(got, mismatch.judge)
    conceded = {each.formula: each for each in standard.approximations}

    def conceding(approximation: Approximation) -> tuple[Approximation, ...]:
        return tuple((conceded | {approximation.formula: approximation}).values())

    def judge_with(approximation: Approximation) -> Judge:
        return candidate.judge(case, replace(standard, approximations=conceding(approximation)))

    def effect_of(judge: Judge) -> float:
        return _error(judge.oracle.whole(), mismatch.judge)

    def best_use(best: Approximation) -> _Use:
        judge, count = judge_with(best), counter.calls[best.formula]
        left, effect = _error(got, judge), effect_of(judge)
        # It may stand in some of the layers only.
        if 1 < count <= _MOST_CALLS and error < 2 * effect and not judge.compare(got).passed:
            for call in range(count):
                calls = tuple(each for each in best.calls or range(count) if each != call)
                fewer = replace(best, calls=calls)
                if calls and (less := _error(got, judge_with(fewer))) < 0.98 * left:
                    left, best = less, fewer
        return left, best

    def shortened(approximation: Approximation) -> list[_Use]:
        trials = [replace(approximation, constants=each) for each in SHORT_CONSTANTS]
        if error > _BEYOND_CONSTANTS * effect_of(judge_with(trials[0])):
            return []
        return [(_error(got, judge_with(each)), each) for each in trials]

    uses: list[_Use] = []
    for formula in counter.calls:
        if formula not in conceded:
            new = Approximation(formula)
            uses += shortened(new) if formula == SHORTENED else [best_use(new)]
        elif formula == TANH and conceded[formula].constants is None:
            uses += shortened(conceded[formula])
    if not uses:
        return None
    left, best = min(uses, key=lambda use: use[0])
    if not left < error * (_MOST_LEFT if oracle.count >= _FEW_OUTPUTS else _MOST_LEFT_OF_FEW):
        return None
    count = counter.calls[best.formula]
    where = f", in {len(best.calls)} of its {count} uses" if best.calls else ""
    cause = f"It computes the {best.formula} in place of the reference's{where}."
    if best.constants:
        cause += " Its constants make that tanh({:.6g} x + {:.6g} x^3).".format(*best.constants)
    return with_cause(mismatch.finding, Kind.APPROXIMATION, cause, approximations=conceding(best))


def _error(got: Tensor, judge: Judge) -> float:
    return judge.oracle.distance(judge.oracle.split(got)).norm
