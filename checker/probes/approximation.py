"""Tell a wrong formula from rounding, even where its error is the smaller of the two.

With inputs and weights that TF32 holds exactly, rounding them costs nothing. What rounding is left,
of values that the kernel derives, changes completely when every operand moves by a percent. The
error of a wrong formula stays. So nothing is allowed for TF32 here, however deep the model is.
"""

import math
import random
from dataclasses import replace

import torch
from torch import Tensor

from fusedserve.models.base.precision import LEVELS, STORAGE_TYPES, derived_precision

from ..cases.case import Case, Weights
from ..judge.arithmetic import jitter, round_to_tf32
from ..judge.comparison import Judge
from ..judge.cudnn import cudnn_in_float32
from ..judge.oracle import finite, measure
from ..judge.pieces import flat_pieces
from ..judge.standard import Standard
from ..report import Finding, Kind, with_cause
from ..study import Study
from ..subject.candidate import Candidate, Mismatch, Part
from .formulas import as_approximation
from .half_arithmetic import half_levels
from .shrinking import Shown, differing
from .truncation import truncated_outputs, with_truncated_sums

_NEIGHBOURS = 4
_STEP, _FINE_STEP = 2.0**-7, 2.0**-10  # an ulp of bfloat16, and one of TF32
_BELOW_TF32 = 2.0**-12  # under half of its ulp
_MAGNIFIED = 2 * _STEP  # of the output, which a fine step then still moves by what bfloat16 rounds
_MOST_CHANGE = 0.3  # of the error, from one neighbour to the next
_LIKE_TRUNCATION = 0.7  # the cosine between two errors
_SYSTEMATIC = "The error is systematic, like that of another epsilon or constant."


@cudnn_in_float32()  # its rounding would drown the error of a candidate that calls it
def rule_out_approximation(study: Study, candidate: Candidate, *cases: Case) -> None:
    """Raises a Failure. Leaves both models with weights near those that they had.

    Where it takes no weights, the inputs alone move, and are left for it to round.
    """
    weights, generator = candidate.weights, torch.Generator(study.problem.device).manual_seed(0)
    level, factors = study.standard.precision.level, random.Random(0)
    strict = replace(study.standard, precision=derived_precision(level, exact_operands=True))

    def near(values: Tensor, step: float, factor: float = 1.0) -> Tensor:
        """A piece at a time, as huge weights wait on the host and must stay there."""
        moved = values.clone(memory_format=torch.contiguous_format)
        for piece in flat_pieces(moved):
            new = piece.to(study.problem.device)
            new = jitter(new, step, generator).mul_(factor) if step else new
            piece.copy_(round_to_tf32(new) if candidate.takes_weights else new)
        return moved

    def near_input(x: Tensor, step: float, factor: float) -> Tensor:
        least, greatest = x.aminmax()
        moved = near(x, step, factor)
        if study.style.folded and len(inside := moved[(least <= moved) & (moved <= greatest)]):
            return moved.clamp_(inside.min(), inside.max())  # which TF32 holds as well
        return moved.clamp_(max=1) if least >= 0 and greatest <= 1 else moved  # a probability

    def move_weights(step: float) -> None:
        keys = study.variable_keys if candidate.takes_weights else ()
        moved = {key: near(weights.state[key], step) for key in keys}
        candidate.load(Weights(weights.about, weights.state | moved))

    def run(case: Case, step: float) -> list[Part]:
        # Jitter averages out of a long mean, which would round as it did. The inputs share the
        # factor, or it would shift their differences, and a wrong formula's error with them.
        factor = 1 + factors.uniform(-step, step)
        inputs = study.maker.changed(case.inputs, lambda x: near_input(x, step, factor))
        about = case.about + ", all exact in TF32" * candidate.takes_weights
        exact = case._replace(about=about, inputs=inputs)
        return list(candidate.parts(exact, strict, candidate.run(exact).clone()))

    def persists(case: Case, error: Tensor, want: Tensor, step: float = _STEP) -> bool:
        """A ReLU that flips changes any error in part, and a deep model flips many."""
        left, is_spared = _NEIGHBOURS, False
        while left:
            move_weights(step)
            left -= 1
            for _, got, judge in run(case, step):
                if (change := _change(error, _error(got, judge))) < _MOST_CHANGE:
                    continue
                if change >= 1 or is_spared or not candidate.takes_weights:
                    return False
                if step == _STEP and _change(want, judge.oracle.whole()) > _MAGNIFIED:
                    return persists(case, error, want, _FINE_STEP)
                left, is_spared = left + 2, True  # two more must make up for it
        return True

    def is_of_tensor_cores(exact: Case, error: Tensor, judge: Judge) -> bool:
        """A factor just under 1 looks like their sums, but it does not round the inputs too."""
        if not _is_alike(error, _error(with_truncated_sums(judge.oracle), judge)):
            return False
        inputs = study.maker.changed(exact.inputs, lambda x: x * (1 - _BELOW_TF32))
        parts = candidate.parts(exact._replace(inputs=inputs), strict)
        return any(_change(error, _error(p.got, p.judge)) >= _MOST_CHANGE for p in parts)

    move_weights(0.0)
    # More draws of noise are spent only on an error that has proved to last.
    runs = [(c, p, p.judge.locate(p.got, draws=1)[0]) for c in cases for p in run(c, 0.0)]
    for case, (exact, got, judge), result in runs:
        if not result.passed:
            error = _error(got, judge)
            narrowed = case._replace(output=exact.output, rows=exact.rows)
            if not persists(narrowed, error, judge.oracle.whole()):
                continue
            move_weights(0.0)
            result, faults = judge.locate(got)
        if result.passed:
            candidate.comparisons.append(result)
            continue
        mismatch = Mismatch(exact, got, judge, result, faults)
        outputs = truncated_outputs(judge.oracle)
        needs = next((each for each, y in outputs if _is_alike(error, _error(y, judge))), None)
        if not needs and is_of_tensor_cores(exact, error, judge):
            needs = "tf32"
        if needs and LEVELS.index(needs) <= LEVELS.index(level):
            continue
        if needs:
            cause = "That is the error of TF32 that truncates, as tl.dot's does by default."
            finding = with_cause(mismatch.finding, Kind.REDUCED_PRECISION, cause, precision=needs)
        else:
            named = as_approximation(study, candidate, strict, mismatch, got)
            named = named or _as_half_arithmetic(candidate, strict, mismatch)
            finding = named or with_cause(mismatch.finding, Kind.WRONG, _SYSTEMATIC)
        fault = cudnn_in_float32()(differing(candidate, strict, finding))
        raise Shown(finding, exact, candidate.weights, fault)


def _as_half_arithmetic(
    candidate: Candidate, strict: Standard, mismatch: Mismatch
) -> Finding | None:
    """A small bias, for one, is rounded off in the same way however the operands move."""
    for level in half_levels(candidate, mismatch.case):
        laxer = replace(strict, precision=derived_precision(level, exact_operands=True))
        is_new = LEVELS.index(level) > LEVELS.index(strict.precision.level)
        if is_new and candidate.judge(mismatch.case, laxer).compare(mismatch.got).passed:
            cause = f"It computes in {STORAGE_TYPES[level]}, whose rounding explains that."
            return with_cause(mismatch.finding, Kind.REDUCED_PRECISION, cause, precision=level)
    return None


def outweighs_a_step(got: Tensor, judge: Judge) -> bool:
    """Whether the error is more than the output moves with its inputs, so that any would last."""
    oracle, generator = judge.oracle, torch.Generator(got.device).manual_seed(0)

    def stepped(x: Tensor) -> Tensor:
        return x if x.equal(x.round()) else jitter(x, _STEP, generator)  # labels stay

    return oracle.distance(oracle.split(got)).norm > oracle.distance(oracle.run(stepped)).norm


def _error(got: Tensor, judge: Judge) -> Tensor:
    oracle = judge.oracle
    return finite(oracle.whole(oracle.split(got)).double() - oracle.whole())


def _change(before: Tensor, after: Tensor) -> float:
    if before.shape != after.shape or not (size := measure([before]).norm):
        return math.inf
    return measure([after - before]).norm / size


def _is_alike(error: Tensor, other: Tensor) -> bool:
    alike = (error * other).sum() > _LIKE_TRUNCATION * error.norm() * other.norm()
    return bool(alike and error.norm() < 4 * other.norm())
