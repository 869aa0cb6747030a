"""Compile a `compile = true` model for the sizes that no probe has met, and judge each graph."""

import sys

from ..cases.running import takes
from ..evidence import Evidence
from ..study import Study
from ..subject.candidate import Candidate


def probe(study: Study, candidate: Candidate) -> Evidence:
    # Only a compiled model has imported that module, and with it Dynamo, which takes seconds.
    compiled, model = sys.modules.get("fusedserve.checker.subject.compiled"), candidate.module
    if not (compiled and isinstance(model, compiled.Compiled)):
        return Evidence()
    from ..subject.graph_sizes import cover_sizes

    def run_if_taken(changes: dict[str, int]) -> None:
        case = study.case(candidate, study.style, changes)
        if takes(study.reference, case.inputs, study.standard.changes_inputs):
            candidate.expect(case)

    sizes = study.sizes
    declared = {*sizes.declared, *study.problem.sizes}
    notes = cover_sizes(model, sizes, declared, study.maker.example(0), run_if_taken)
    if why := model.compiler.unstorable:
        notes.append(f"torch.compile traces it again at every start, since {why}.")
    return Evidence(notes=notes)
