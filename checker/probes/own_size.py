"""Compare at the size of `get_inputs()`: on its own values, then on informative ones."""

from ..cases.running import refusal, takes
from ..evidence import Evidence
from ..report import Inconclusive
from ..study import Study
from ..subject.candidate import Candidate


def probe(study: Study, candidate: Candidate) -> Evidence:
    candidate.load(study.stock)
    candidate.expect(study.case(candidate, None, {}))
    candidate.load(study.weights)
    _require_that_it_takes_drawn_values(study)
    # No name holds a case, so that one is freed before the next is drawn.
    tries = (candidate.expect(study.case(candidate, study.style, {})) for _ in range(3))
    return Evidence(informative=any(result.informative for result in tries))


def _require_that_it_takes_drawn_values(study: Study) -> None:
    """Or the candidate would be blamed for raising as its reference does."""
    inputs = study.maker.draw(study.style, study.sizes.shapes(study.sizes.working()), 0)
    if not takes(study.reference, inputs, study.standard.changes_inputs):
        raise Inconclusive(
            "The reference refuses the values that the check draws: "
            f"{refusal(study.reference, inputs, None)} Have both models make valid inputs from "
            "any values, as sigmoid(x) makes a probability, and x @ x.mT + I a definite matrix."
        )
