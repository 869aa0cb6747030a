"""A number that `get_inputs()` passes is an input too, and not a constant to build in."""

from typing import Any

from torch import Tensor

from ..cases.case import Case
from ..cases.running import is_safe_to_run, outputs_of
from ..evidence import Evidence
from ..judge.outputs import Outputs, tensors_in
from ..study import Study
from ..subject.candidate import Candidate
from ..subject.guard import Raised


def probe(study: Study, candidate: Candidate, case: Case) -> Evidence:
    """A candidate may raise at another value: only the given one is served."""
    untested = []
    for position, value in enumerate(case.inputs):
        if isinstance(value, Tensor) or value is None:
            continue
        if not any(_passes(study, candidate, case, position, other) for other in _others(value)):
            name = study.maker.argument_names[position]
            untested.append(f"Other values of {name} than that of get_inputs().")
    return Evidence(untested=untested)


def _others(value: Any) -> tuple[Any, ...]:
    if isinstance(value, bool):
        return (not value,)
    if isinstance(value, int):
        return (value + 1, value - 1)
    return (value * 0.75 or 0.25,) if isinstance(value, float) else ()


def _passes(study: Study, candidate: Candidate, case: Case, position: int, value: Any) -> bool:
    inputs = case.with_input(position, value)
    may_index = type(value) is int and not all(x.is_floating_point() for x in tensors_in(inputs))
    if may_index and not is_safe_to_run(study.reference, inputs, case.inputs):
        return False
    outputs = outputs_of(study.reference, inputs) or Outputs()
    if list(outputs) != study.standard.names or any(y.isnan().any() for y in outputs.values()):
        return False
    about = f"{case.about}, and {study.maker.argument_names[position]} = {value}"
    try:
        candidate.expect(Case(about, inputs))
    except Raised:
        candidate.renew()
        return False
    return True
