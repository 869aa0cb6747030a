"""Name what every case of a check has in common, since a pass says nothing beyond it."""

from ..evidence import Evidence
from ..report import listed
from ..study import Study
from ..subject.candidate import Candidate


def probe(study: Study, candidate: Candidate) -> Evidence:
    untested = [
        f"Values of {port.name} that are not {study.maker.structures[position]} matrices."
        for port, position in zip(study.sizes.ports, study.maker.positions, strict=True)
        if position in study.maker.continuous() and study.maker.structures[position]
    ]
    buffers = dict(study.reference.named_buffers())
    fixed = [
        key
        for key in study.stock.state
        if key in buffers and key not in study.variable_keys
        if not key.endswith("num_batches_tracked")
    ]
    if fixed:
        names = listed(fixed)
        untested.append(f"Other values of these buffers, which it may have built in: {names}.")
    if study.standard.changes_inputs:
        untested.append(
            "What it leaves in the inputs that the reference writes to. Have both models return "
            "those tensors too, if they are results."
        )
    return Evidence(untested=untested)
