"""Run a candidate on one case and judge it. Every check, at start-up too, is made of these."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedserve.models.base.precision import derived_precision
from fusedserve.models.base.reference import show
from fusedserve.models.signature import OUTPUT
from fusedserve.models.weights import State

from ..cases.case import Case, Weights
from ..contract import Route, Transfer
from ..judge.arithmetic import copies
from ..judge.comparison import Comparison, Judge, form_of, judges, worst_of
from ..judge.oracle import Inputs
from ..judge.outputs import Outputs, tensors_in
from ..judge.pieces import elements, fingerprint, flat_pieces, is_huge
from ..judge.screening import is_near_eager
from ..judge.standard import Standard
from ..judge.twins import Twins
from ..report import Failure, Finding, Kind, listed
from .guard import Guard, require_plain
from .mismatch import Mismatch, its_output, require_form
from .problem import SEED

__all__ = ["Candidate", "Mismatch", "Part", "identical", "refill", "require_form"]

_NOTHING_SHOWN = Comparison(True, False, 0.0, 0.0, 0.0)


class Part(NamedTuple):
    """One output, or one piece of it, in the reference's form."""

    case: Case  # narrowed to it
    got: Tensor
    judge: Judge


class Candidate:
    """A candidate beside its reference. The two hold the same weights."""

    def __init__(
        self,
        construct: Callable[[Transfer, State, int], nn.Module],
        reference: nn.Module,
        standard: Standard,
        guard: Guard,
    ) -> None:
        self._construct, self._reference, self.standard = construct, reference, standard
        self._twins = Twins()
        self.guard = guard
        self.module: nn.Module = nn.Identity()  # until the first `load` or `renew`
        self.weights = Weights("its own weights", {})
        self.transfer = Transfer(Route.SEED)  # until transfer.py finds a better one
        self.seeds = itertools.count(3, 3)  # for new cases
        self.may_change_inputs = False  # once that has been reported
        self.ill_conditioned: set[str] = set()  # reported cases, where it may round as float16
        self.reference_gives_tuple = False  # of several outputs
        self.comparisons: list[Comparison] = []  # those that passed

    @property
    def takes_weights(self) -> bool:
        return self.transfer.route is not Route.SEED

    def load(self, weights: Weights, seed: int = SEED) -> None:
        self.weights = weights
        self._reference.load_state_dict(weights.state)
        self.renew(seed)

    def renew(self, seed: int = SEED) -> None:
        """A new ModelNew, which remembers no call."""
        self.module = nn.Identity()  # frees the last one first
        self.guard.loans.recall()
        with self.guard(f"constructing the model, with {self.weights.about}"):
            self.module = self._construct(self.transfer, self.weights.state, seed)

    def forward(self, arguments: Inputs, about: str = "any input") -> Outputs:
        """For use under the guard. The outputs have the reference's names, and its order."""
        result, names = self.module(*arguments), self.standard.names
        try:
            got = Outputs.of(result)
        except TypeError as error:
            raise Failure(
                Finding(Kind.WRONG, f"It has no usable output: {error}.", about)
            ) from None
        are_tuples = self.reference_gives_tuple and isinstance(result, tuple | list)
        if are_tuples and len(got) == len(names) and f"{OUTPUT}0" in (*got, *names):
            got = Outputs(zip(names, got.values(), strict=True))  # one side names nothing
        if got.keys() != set(names):
            message = f"Its outputs are {listed(list(got))}, and the reference's {listed(names)}."
            if names == [OUTPUT]:
                returned = f"a {type(result).__name__} ({listed(list(got))})"
                message = f"It returns {returned}, and the reference one tensor."
            raise Failure(Finding(Kind.WRONG, message, about))
        for output in got.values():
            require_plain(output, about)
        return Outputs({name: got[name] for name in names})

    def arguments(self, case: Case) -> Inputs:
        """A copy of the inputs, unless they are huge and it has no leave to change them."""
        may_change = self.standard.changes_inputs or self.may_change_inputs
        lends = not may_change and is_huge(elements(case.inputs))
        return case.inputs if lends else copies(case.inputs)

    def run(self, case: Case, arguments: Inputs | None = None) -> Outputs:
        """All that it returns. Give `arguments` if the case's values must be in those tensors."""
        arguments = arguments or self.arguments(case)
        lends = arguments is case.inputs
        before = fingerprint(case.inputs) if lends else None
        with self.guard(case.about):
            got = self.forward(arguments, case.about)
        if lends:
            wrote = fingerprint(arguments) != before
        else:
            wrote = not (identical(arguments, case.inputs) or self.reference_changes(case.inputs))
        if wrote and not self.may_change_inputs:
            message = "It writes to its input, which the reference leaves alone."
            raise Failure(Finding(Kind.CHANGED_INPUT, message, case.about))
        return got

    def call(self, case: Case, arguments: Inputs | None = None) -> Tensor:
        """The part of its outputs that the case is narrowed to, or else the first output."""
        return self._narrowed(case, self.run(case, arguments))

    def judge(self, case: Case, standard: Standard | None = None) -> Judge:
        """Of what `call` gives."""
        return Judge(*self._question(case, standard), name=case.output)

    def parts(
        self, case: Case, standard: Standard | None = None, got: Tensor | Outputs | None = None
    ) -> Iterator[Part]:
        """Raises a Failure at an output of another form than the reference's."""
        got = self.run(case) if got is None else got
        if isinstance(got, Tensor):
            judge = self.judge(case, standard)
            yield Part(case, require_form(case, got, judge), judge)
            return
        for piece in self._pieces(case, got):
            for judge in judges(*self._question(piece, standard)):
                part = piece._replace(output=judge.oracle.name)
                output = self._narrowed(part, got)
                if case.output in (None, part.output) and not judge.excuses_size(output):
                    yield Part(part, require_form(part, output, judge), judge)

    def expect(self, case: Case, got: Tensor | Outputs | None = None) -> Comparison:
        """Raises a Failure unless its outputs, or `got`, are right."""
        got = self.run(case) if got is None else got
        results: list[Comparison] = []
        standard = self.standard
        if case.about in self.ill_conditioned and standard.precision.level != "bf16":
            standard = replace(standard, precision=derived_precision("fp16"))
        screens = isinstance(got, Outputs)
        for piece in () if self._matches_eager(case, got) else self._pieces(case, got):
            # The first piece gives the figures. After one that is far from eager, the rest will be.
            if results and (screens := screens and self._is_near_eager(piece, got)):
                continue
            for part in self.parts(piece, standard, got):
                comparison, faults = part.judge.locate(part.got)
                if not comparison.passed:
                    raise Mismatch(*part, comparison, faults)
                results.append(comparison)
        self.comparisons.append(worst_of(results or [_NOTHING_SHOWN]))
        return self.comparisons[-1]

    def mismatch(self, case: Case, got: Tensor | Outputs) -> Mismatch | None:
        """Like `expect`, for a caller that knows why the values might be wrong."""
        try:
            self.expect(case, got)
        except Mismatch as mismatch:
            return mismatch
        return None

    def reference_changes(self, inputs: Inputs) -> bool:
        arguments = copies(inputs)
        self._reference(*arguments)
        return not identical(arguments, inputs)

    def _question(
        self, case: Case, standard: Standard | None
    ) -> tuple[Standard, nn.Module, Inputs, Inputs | None, Twins]:
        standard, inputs, second = standard or self.standard, case.inputs, case.second
        if case.rows and (cut := self.standard.cut):
            inputs, second = (x and cut.of_inputs(x, case.rows) for x in (inputs, second or ()))
        # Float64 is for what can be cut into pieces, which a huge sample cannot.
        samples = 1 if standard.batch_axis is None else len(next(tensors_in(inputs)))
        if not standard.is_built_in and is_huge(standard.work(inputs) / samples / 2):
            standard = replace(standard, exact_type=torch.float32)
        return standard, self._reference, inputs, second or None, self._twins

    def _pieces(self, case: Case, got: Tensor | Outputs) -> list[Case]:
        cut, is_whole = self.standard.cut, case.rows is None and isinstance(got, Outputs)
        pieces = cut.pieces(case.inputs) if cut and is_whole else []
        return [case._replace(rows=rows) for rows in pieces] if len(pieces) > 1 else [case]

    def _narrowed(self, case: Case, got: Outputs) -> Tensor:
        name = case.output or self.standard.names[0]
        output, cut = got[name], self.standard.cut
        if not (case.rows and cut):
            return output
        axis, length = cut.output_axes[name], cut.length(case.inputs)
        if output.shape[axis : axis + 1] != (length,):
            message = f"{its_output(name)} is {show(output.shape)}, for {length} samples."
            raise Failure(Finding(Kind.WRONG, message, case.about))
        # A view would keep the whole of a huge output alive.
        return output.narrow(axis, case.rows.start, case.rows.stop - case.rows.start).clone()

    def _is_near_eager(self, piece: Case, got: Tensor | Outputs) -> bool:
        """If so a judge would pass it, and its runs in float64 are saved."""
        standard, _, inputs, *_ = self._question(piece, None)
        assert isinstance(got, Outputs)
        for name in [piece.output] if piece.output else standard.names:
            output = self._narrowed(piece._replace(output=name), got)
            if not is_near_eager(standard, self._reference, inputs, name, output):
                return False
        return True

    def _is_huge_and_whole(self, case: Case) -> bool:
        standard = self.standard
        is_whole = standard.cut is None and standard.batch_axis is None
        return is_whole and is_huge(standard.work(case.inputs) / 2)

    def _matches_eager(self, case: Case, got: Tensor | Outputs) -> bool:
        """Where inputs cannot be cut, outputs still can. This allows less than the judge does."""
        if isinstance(got, Tensor) or not self._is_huge_and_whole(case):
            return False
        inputs = self.standard.for_one_run(case.inputs)
        as_given = Standard(self.standard.precision), nn.Identity()
        return all(
            form_of(got[name]) == form_of(want)
            and all(
                Judge(*as_given, wanted).compare(piece).passed
                for wanted, piece in zip(flat_pieces(want), flat_pieces(got[name]), strict=True)
            )
            for name, want in Outputs.of(self._reference(*inputs)).items()
        )


def refill(arguments: Inputs, values: Inputs) -> Inputs:
    for target, source in zip(tensors_in(arguments), tensors_in(values), strict=True):
        target.data.copy_(source)  # leaves the version counter as it is
    return arguments


def identical(first: Inputs, second: Inputs) -> bool:
    return all(
        x.shape == y.shape
        and all(
            bool(((a == b) | ((a != a) & (b != b))).all())
            for a, b in zip(flat_pieces(x), flat_pieces(y), strict=True)
        )
        for x, y in zip(tensors_in(first), tensors_in(second), strict=True)
    )
