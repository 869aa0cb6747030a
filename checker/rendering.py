"""A report for people, and for programs."""

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from fusedserve.models.base.reference import show

from .contract import Contract
from .report import Finding, Report, Severity, Timing, Verdict

JSON_VERSION = 1
_LABEL_WIDTH = 14
_IN_A_SENTENCE = {
    Severity.ERROR: "an error",
    Severity.PRECISION: "a matter of precision",
    Severity.EDGE_CASE: "an edge case",
}


def as_json(report: Report) -> dict[str, Any]:
    document: dict[str, Any] = {"version": JSON_VERSION, **dataclasses.asdict(report)}
    for port in document["contract"]["ports"] if report.contract else ():
        if not port["columns"]:  # so that any other input reads exactly as it was released
            del port["columns"]
    return document


def as_text(report: Report) -> str:
    lines = [_printable(_headline(report))]
    for label, text in _rows(report):
        lines += textwrap.wrap(
            _printable(text),
            100,
            initial_indent=f"  {label}".ljust(_LABEL_WIDTH),
            subsequent_indent=" " * _LABEL_WIDTH,
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def _headline(report: Report) -> str:
    verdict, subject = str(report.verdict).upper(), f"{report.name}, on {report.device}"
    if gravest := report.finding:
        count = sum(not finding.allowed for finding in report.findings)
        which = f"the gravest of {count} findings is " if count > 1 else ""
        return f"{verdict}: {gravest.kind}  {subject} ({which}{_IN_A_SENTENCE[gravest.severity]})"
    allowed = ", ".join(finding.kind for finding in report.findings)
    return f"{verdict}  {subject}" + (f" (allowed: {allowed})" if allowed else "")


def _rows(report: Report) -> Iterator[tuple[str, str]]:
    for finding in report.findings:
        yield from _finding_rows(finding)
    if flags := _flags_that_pass(report.findings):
        yield "To pass", flags
    if report.reason:
        yield "Reason", report.reason
    if report.verdict is Verdict.PASSED and report.relative_error is not None:
        closest = f"{report.relative_error:.2g} of the spread, against {report.tolerance:.2g}"
        counts = f"{report.cases}, {report.telling_cases} informative"
        yield "Cases", f"{counts}; closest error {closest}"
    if report.weights:
        yield "Weights", report.weights
    if contract := report.contract:
        yield from _contract_rows(contract, bool(report.own_size_only))
        yield "Not found", ", ".join(report.looked_for)
    if report.usual_check is not None:
        outcome = "passes" if report.usual_check else "fails"
        yield "Usual check", f"{outcome} allclose(1e-4) with stock weights and get_inputs()"
    if report.timing:
        yield from _timing_rows(report.timing)
    frozen = report.contract.frozen if report.contract else ()
    yield from (("Note", note) for note in report.notes if note not in frozen)
    yield from (("Untested", gap) for gap in report.untested)


def _finding_rows(finding: Finding) -> Iterator[tuple[str, str]]:
    label = "Allowed" if finding.allowed else "Finding"
    yield label, f"{finding.kind} ({finding.severity}). {finding.message}"
    yield "Case", finding.case
    if finding.smallest_case:
        yield "Smallest", finding.smallest_case
    if finding.accepted_by and not finding.allowed:
        yield "To accept", finding.accepted_by


def _flags_that_pass(findings: Sequence[Finding]) -> str | None:
    """Where it takes several, and they would be enough."""
    left = [finding for finding in findings if not finding.allowed]
    flags = [finding.accepted_by for finding in left if finding.accepted_by]
    return " ".join(flags) if len(flags) == len(left) > 1 else None


def _contract_rows(contract: Contract, own_size_only: bool) -> Iterator[tuple[str, str]]:
    shapes = ", ".join(f"{port.name} {show(port.axes)}" for port in contract.ports)
    limits = "".join(f"; {name} up to {size}" for name, size in contract.largest_sizes.items())
    yield "Sizes", ("only its own size: " if own_size_only else "") + shapes + limits
    yield from (("Frozen", sentence) for sentence in contract.frozen)
    if len(contract.outputs) > 1:
        yield "Outputs", ", ".join(f"{port.name} ({port.dtype})" for port in contract.outputs)
    batched = contract.batch_axis is not None
    batching = "samples are independent" if batched else "each request must run alone"
    if contract.padding:
        batching += f"; padding along {', '.join(contract.padding.axes)} changes no output"
    yield "Batching", batching


def _timing_rows(timing: Timing) -> Iterator[tuple[str, str]]:
    shapes = " and ".join(map(show, timing.shapes))
    speedups = _speedups(timing.candidate_ms, timing.eager_ms, timing.compiled_ms)
    yield "Speed", f"{timing.candidate_ms:.3g} ms at {shapes}: {speedups}"
    if cold := timing.cold_candidate_ms:
        speedups = _speedups(cold, timing.cold_eager_ms, timing.cold_compiled_ms)
        yield "Cold L2", f"{cold:.3g} ms: {speedups}"
    if timing.candidate_peak_bytes is not None:
        peaks = {"eager": timing.eager_peak_bytes, "torch.compile": timing.compiled_peak_bytes}
        others = ", ".join(f"{_mib(n)} for {name}" for name, n in peaks.items() if n is not None)
        yield "Peak memory", f"{_mib(timing.candidate_peak_bytes)}, against {others}"


def _speedups(ours: float, eager: float | None, compiled: float | None) -> str:
    others = {"eager": eager, "torch.compile": compiled}
    return ", ".join(f"{ms / ours:.2f}x {name} ({ms:.3g} ms)" for name, ms in others.items() if ms)


def _mib(count: int) -> str:
    mib = count / 2**20
    return f"{mib:,.0f} MiB" if mib >= 100 else f"{mib:.3g} MiB"


def _printable(text: str) -> str:
    """A candidate's exception must not be able to drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
