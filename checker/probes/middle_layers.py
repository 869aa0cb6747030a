"""Reach the layers of a deep model that a skip connection lets the input pass by.

The skip makes a case informative while all that the other path computes fades away. That path
shows once each layer is scaled to keep its variance.
"""

from collections.abc import Sequence

from torch import Tensor

from ..cases.case import Case
from ..cases.running import outputs_of
from ..cases.search import middle_matrices
from ..evidence import Evidence
from ..judge.comparison import INFORMATIVE_MARGIN
from ..judge.oracle import finite, measure
from ..judge.outputs import Outputs
from ..judge.pieces import sample
from ..report import listed
from ..study import Study, balanced_setup
from ..subject.candidate import Candidate
from .approximation import rule_out_approximation

_MOST_WATCHED = 12  # matrices, evenly spaced. Each costs a run of the reference


def probe(study: Study, candidate: Candidate) -> Evidence:
    if not (middle := middle_matrices(study.reference)):
        return Evidence()
    watched = middle[:: -(-len(middle) // _MOST_WATCHED)]
    unseen = _unseen(study, candidate, study.working_case(candidate), watched)
    if unseen and candidate.takes_weights:
        setup = balanced_setup(study, candidate.guard.progress)
        candidate.load(setup.weights if setup else study.weights)
        if setup:
            case = study.case(candidate, setup.style, study.sizes.working())
            unseen = _unseen(study, candidate, case, unseen)
            rule_out_approximation(study, candidate, case)
    if not unseen:
        return Evidence()
    untested = (
        f"Middle layers that hardly move the output, such as {listed(unseen, most=3)}. Only a "
        "large error would show there, so check them as a model of their own."
    )
    return Evidence(untested=[untested])


def _unseen(study: Study, candidate: Candidate, case: Case, keys: Sequence[str]) -> list[str]:
    """Judges the case, and gives the matrices that could be all zeros and hardly show."""
    least = INFORMATIVE_MARGIN * candidate.expect(case).tolerance

    def samples() -> list[Tensor]:
        outputs = outputs_of(study.reference, case.inputs) or Outputs()
        return [finite(sample(output)) for output in outputs.values()]

    def shows(key: str) -> bool:
        weight = study.reference.get_parameter(key).zero_()
        without = samples()
        weight.copy_(candidate.weights.state[key])
        return len(without) != len(plain) or any(
            y.shape != other.shape or measure([other - y]).norm > least * (y - y.mean()).norm()
            for y, other in zip(plain, without, strict=True)
        )

    plain = samples()
    return [key for key in keys if not shows(key)]
