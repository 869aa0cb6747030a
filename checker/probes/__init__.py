"""The probes, in the order in which they run. Each looks for one kind of fault.

A probe returns its evidence. It starts with both models holding the study's informative weights,
and may load others. Where `candidate.expect` or `candidate.call` raises, that is its finding.
"""

from collections.abc import Callable, Generator, Sequence

from ..cases.case import Case
from ..evidence import Evidence, merged
from ..study import Study
from ..subject.candidate import Candidate
from . import (
    cached_output,
    custom_kernel,
    deferred_work,
    extremes,
    half_outputs,
    labels,
    leaking_samples,
    lost_nans,
    middle_layers,
    minus_infinity,
    other_sizes,
    other_values,
    own_size,
    plain_arguments,
    replaced_functions,
    small_variances,
    smallest_size,
    stray_stream,
    stray_writes,
    ties,
    unvaried,
    unwritten_output,
    varying_results,
)
from .running import Probe, run_in_order


def _on_one_case(*probes: Callable[[Study, Candidate, Case], Evidence]) -> Probe:
    """Each varies the same informative case in its own way."""

    def run_all(study: Study, candidate: Candidate) -> Evidence:
        candidate.renew()  # without what it kept from other sizes
        case = study.working_case(candidate)
        return merged(probe(study, candidate, case) for probe in probes)

    return run_all


# These still run on a candidate whose values are known to be wrong.
_OF_BEHAVIOUR: tuple[Probe, ...] = (
    unwritten_output.probe,
    cached_output.probe,
    varying_results.probe,
    stray_stream.probe,
    deferred_work.probe,
    lost_nans.probe,
    custom_kernel.probe,
    replaced_functions.probe,
)
PROBES: tuple[Probe, ...] = (
    own_size.probe,
    stray_writes.probe,
    other_sizes.probe_slow_batch,  # early, so that the rest can run on a smaller batch
    other_values.probe,
    other_sizes.probe,
    smallest_size.probe,
    middle_layers.probe,
    small_variances.probe,
    _on_one_case(labels.probe, ties.probe, plain_arguments.probe, minus_infinity.probe),
    unvaried.probe,
    half_outputs.probe,
    extremes.probe_scales,
    extremes.probe_offsets,
    *_OF_BEHAVIOUR,
    leaking_samples.probe,
)


def run_probes(
    study: Study, candidate: Candidate, probes: Sequence[Probe] = PROBES
) -> Generator[Evidence, None, tuple[Study, Evidence]]:
    """Returns the study as the probes left it, and all that they yielded."""
    return run_in_order(study, candidate, probes, _OF_BEHAVIOUR)
