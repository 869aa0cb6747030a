"""Put one candidate through every probe, against a reference that has been studied."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from fusedserve.models.base.precision import STORAGE_TYPES
from fusedserve.models.signature import BATCH

from .contract import Contract
from .evidence import Evidence, found
from .judge.comparison import passes_allclose
from .judge.outputs import Outputs
from .judge.pieces import may_stay_on
from .probes import (
    PROBES,
    compiled_sizes,
    first_call,
    labels,
    other_sizes,
    overlong,
    own_size,
    padding,
    run_probes,
)
from .probes.running import Probe
from .report import Inconclusive, Kind, Misuse, Severity, listed
from .study import Study, with_informative_setups
from .subject import transfer
from .subject.candidate import Candidate

# With no candidate, all that is left to learn is how the reference may be served.
_OF_A_LONE_REFERENCE: tuple[Probe, ...] = (
    own_size.probe,
    other_sizes.probe_slow_batch,
    other_sizes.probe,
    lambda study, candidate: labels.probe(study, candidate, study.working_case(candidate)),
)
_OF_THE_SIZES_LEFT_FREE: tuple[Probe, ...] = (overlong.probe, padding.probe, compiled_sizes.probe)


def examine(study: Study, candidate: Candidate) -> Iterator[Evidence]:
    """Raises Failure or Inconclusive where no probe can go on."""
    usual_check, first = _usual_check(study, candidate)
    yield Evidence(usual_check=usual_check)
    at_first = first_call.unlike_later_calls(study, candidate, first) if first else None
    candidate.transfer = transfer.find(study, candidate, matches_by_seed=usual_check)
    yield transfer.describe(study, candidate)
    if not candidate.takes_weights:
        if study.checkpoint is not None:
            raise Misuse(transfer.NO_CHECKPOINT_BY_SEED)
        study = replace(study, redrawn=study.stock)  # no other weights reach it
        study = with_informative_setups(study, candidate.guard.progress, vary_weights=False)
    if study.own_size:
        why = "own_size = false would free them."
        study = replace(study, sizes=study.sizes.fixing(*study.sizes.own, because=why))

    alone = study.problem.alone
    probes = (*(_OF_A_LONE_REFERENCE if alone else PROBES), *_OF_THE_SIZES_LEFT_FREE)
    study, known = yield from run_probes(study, candidate, probes)
    if any(finding.severity is Severity.ERROR for finding in known.findings):
        return
    if at_first:  # only now, as memory that it never wrote would also explain it
        yield found(at_first)
        return
    if not (known.informative or alone):
        raise Inconclusive(_why_nothing_showed(study, candidate))
    yield Evidence(contract=_contract(study, candidate, known))


def _why_nothing_showed(study: Study, candidate: Candidate) -> str:
    if study.variable_keys and not candidate.takes_weights:
        return (
            "With stock weights, no inputs were found under which the reference's output depends "
            "on its input by ten times the tolerance, and ModelNew takes no other weights. Give "
            f"its parameters the reference's names and shapes ({listed(study.variable_keys)})."
        )
    level = study.standard.precision.level
    hint = f" The tolerance is {level}'s: a check in float32, or of fewer layers, may succeed."
    return (
        "No weights or inputs were found under which the reference's output depends on "
        "its input by ten times the tolerance, so a match proves nothing. Have it "
        "return a value from before the step that flattens it, or give it --weights."
        + (hint if level in STORAGE_TYPES else "")
    )


def _usual_check(study: Study, candidate: Candidate) -> tuple[bool, list[Tensor]]:
    """KernelBench's: stock weights, the file's inputs, and allclose against eager.

    If the first call fails it, this also gives samples of that call's outputs.
    """
    candidate.load(study.stock)
    for number in range(len(study.maker.stock)):
        want = Outputs.of(study.reference(*study.maker.example(number)))
        if not may_stay_on(study.problem.device, [want]):
            want = Outputs({name: output.cpu() for name, output in want.items()})
        inputs = study.maker.example(number)
        with candidate.guard(first_call.ABOUT):
            got = candidate.module(*inputs)
        if not passes_allclose(got, want):
            return False, [] if number else first_call.samples_of(got)
        del want, inputs, got
    return True, []


def _contract(study: Study, candidate: Candidate, known: Evidence) -> Contract:
    assert study.traits
    outputs = study.standard.outputs
    leaks = any(finding.kind is Kind.LEAK for finding in known.findings)  # and that is allowed
    if leaks or BATCH not in study.sizes.own:
        outputs = tuple(replace(port, batch_axis=None) for port in outputs)
    return Contract(
        ports=study.sizes.ports,
        own_sizes=study.sizes.own,
        largest_sizes=study.sizes.largest,
        output_shape=study.traits.output_shapes[0],
        output_dtype=outputs[0].dtype,
        batch_axis=outputs[0].batch_axis,
        transfer=candidate.transfer,
        training=study.problem.training,
        precision=study.standard.precision.level,
        changes_inputs=study.standard.changes_inputs,
        outputs=outputs,
        output_shapes=study.traits.output_shapes,
        sized_by_values=study.traits.sized_by_values,
        padding=None if leaks else study.sizes.padding,
        frozen=(*study.sizes.frozen, *_held_to_the_example(study)),
        approximations=study.standard.approximations,
    )


def _held_to_the_example(study: Study) -> Iterator[str]:
    sizes, maker = study.sizes, study.maker
    for name, size in sizes.largest.items():
        if name not in maker.largest:
            yield (
                f"Held: {sizes.place(name)} to at most {size}, as in get_inputs(), since more "
                f"could index past a table. sizes = {{ {name} = LARGEST }} would free it."
            )
    for key, position, port in zip(maker.keys, maker.positions, sizes.ports, strict=True):
        whole = labels.BYTE if maker.stock[0][position].dtype == torch.uint8 else None
        if maker.is_bounded(position):
            continue
        if port.columns:
            yield (
                f"Held: each column of {port.name} to a range of its own, as in get_inputs(). "
                f"inputs.{key}.range = [[LEAST, GREATEST], ...] would free them."
            )
        elif port.bounds and port.bounds not in ((0, 1), whole):
            least, greatest = port.bounds
            yield (
                f"Held: the values of {port.name} between {least} and {greatest}, as in "
                f"get_inputs(). inputs.{key}.range = [LEAST, GREATEST] would free them."
            )
    first = sizes.ports[0].axes[:1]
    if BATCH not in sizes.own and first and first[0] in sizes.declared:
        key = maker.keys[0]
        yield f"No axis is named {BATCH} in inputs.{key}.shape, so each request runs alone."
