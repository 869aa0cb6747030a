"""Learn all that the reference alone can tell. None of the candidate's code runs here."""

import functools
import gc
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import nn

from fusedserve.models.base.precision import LEVELS, STORAGE_TYPES, Precision, derived_precision
from fusedserve.models.base.reference import show
from fusedserve.models.signature import Shapes
from fusedserve.models.weights import State

from .cases.axes import check_declared, find_free_sizes
from .cases.batching import with_batch_axes
from .cases.case import Case, Weights
from .cases.inputs import InputMaker, Style
from .cases.observation import Observation, observe, sized_by_values
from .cases.running import distrust_floats, output_of
from .cases.search import Recipe, Search, Setup, redraw, variable_keys
from .cases.sizes import Sizes, with_small_sizes
from .judge.oracle import Inputs
from .judge.outputs import tensors_in
from .judge.pieces import elements, is_huge
from .judge.standard import Standard
from .report import Inconclusive
from .subject.candidate import Candidate
from .subject.guard import Progress
from .subject.problem import Problem


@dataclass(frozen=True, kw_only=True)
class Traits:
    """All that is costly to learn. It holds no tensor, and can be pickled for other processes."""

    sizes: Sizes
    standard: Standard
    recipes: tuple[Recipe, ...]  # of the informative setups
    output_shapes: Shapes  # at its own size
    sized_by_values: tuple[str, ...]
    asserts_on_floats: bool


@dataclass(frozen=True, kw_only=True)
class Study:
    problem: Problem
    reference: nn.Module  # `Candidate.load` gives it the weights of each case
    maker: InputMaker
    standard: Standard
    sizes: Sizes
    variable_keys: list[str]
    stock: Weights
    redrawn: Weights
    setups: tuple[Setup, ...]  # the most informative first
    checkpoint: State | None = None
    own_size: bool = False  # no other size is to be tried
    traits: Traits | None = None  # until it has been studied

    @property
    def weights(self) -> Weights:
        return self.setups[0].weights

    @functools.cached_property
    def served_weights(self) -> Weights:
        return self.stock if self.checkpoint is None else Weights("the checkpoint", self.checkpoint)

    @property
    def weights_wait_on_host(self) -> bool:
        return any(x.device.type != self.problem.device.type for x in self.stock.state.values())

    @property
    def style(self) -> Style:
        return self.setups[0].style

    @property
    def plain_style(self) -> Style:
        return Style(signed=self.style.signed, folded=self.style.folded)

    def case(
        self,
        candidate: Candidate,
        style: Style | None,
        sizes: Mapping[str, int],
        extreme: bool = False,
        seed: int | None = None,
    ) -> Case:
        """With no seed it is new to the candidate. With no style its values are get_inputs()'s."""
        shapes, seed = self.sizes.shapes(sizes), seed or next(candidate.seeds)
        if is_huge(self.sizes.work(sizes)):
            gc.collect()  # a finding's traceback may still hold the last one
        inputs = self.maker.draw(style, shapes, seed)
        # Without a second, a judge makes its own, a piece at a time.
        second = None if is_huge(elements(inputs)) else self.maker.draw(style, shapes, seed + 1)
        about = f"{style or 'the values of get_inputs()'}, shaped {' and '.join(map(show, shapes))}"
        weights = f", with {candidate.weights.about}" if candidate.weights.state else ""
        return Case(about + weights, inputs, second, extreme)

    def working_case(self, candidate: Candidate) -> Case:
        """Informative, and small enough to run often."""
        return self.case(candidate, self.style, self.sizes.working())

    def usable_case(
        self,
        candidate: Candidate,
        style: Style,
        sizes: Mapping[str, int] | None = None,
        extreme: bool = False,
    ) -> Case | None:
        """None if the reference refuses it, or has few finite outputs for it."""
        case = self.case(candidate, style, {**self.sizes.working(), **(sizes or {})}, extreme)
        if not all(case.inputs[i].isfinite().all() for i in self.maker.continuous()):
            return None
        output = output_of(self.reference, case.inputs)
        return case if output is not None and output.isfinite().float().mean() > 0.25 else None


def first_look(problem: Problem, precision: Precision) -> Study:
    """The reference as it comes, with one size and one set of weights. It has not yet run."""
    reference = problem.build_reference()
    maker = InputMaker(problem, reference)
    state = reference.state_dict()
    # A check has several sets of weights, and only one at a time need be on the device.
    device = "cpu" if is_huge(elements(state.values()) / 2) else problem.device
    state = {key: value.to(device, copy=True) for key, value in state.items()}
    stock = Weights("stock weights", state)
    return Study(
        problem=problem,
        reference=reference,
        maker=maker,
        standard=Standard(precision),
        sizes=Sizes(maker.ports, {}, {}),
        variable_keys=variable_keys(reference),
        stock=stock,
        redrawn=stock,
        setups=(Setup(stock, Style()),),
    )


def study_reference(first: Study, progress: Progress, traits: Traits | None = None) -> Study:
    """Adds its outputs, its free sizes, informative weights and inputs, and its batch axes.

    `traits` are those of an earlier study with the same options, mode and device.
    """
    study = _with_other_weights(first)
    if traits and traits.asserts_on_floats:
        distrust_floats(study.reference, study.maker.stock[0])
    traits = traits or _learn(study, progress)
    setups = tuple(recipe.setup(study.redrawn) for recipe in traits.recipes)
    return replace(
        study, sizes=traits.sizes, standard=traits.standard, setups=setups, traits=traits
    )


def with_outputs(study: Study) -> tuple[Study, Observation]:
    """Runs it at its own size. Raises Misuse or Inconclusive if no check can be made of it."""
    seen = observe(study.reference, study.maker, study.problem.dtype or "float32")
    types = seen.types | {x.dtype for x in tensors_in(study.maker.stock[0])}
    types |= {weight.dtype for weight in study.stock.state.values()}
    # A model that is itself in half precision cannot ask for more.
    precision = study.standard.precision
    if levels := [level for level, dtype in STORAGE_TYPES.items() if dtype in types]:
        precision = derived_precision(max([*levels, precision.level], key=LEVELS.index))
    standard = Standard(
        precision, outputs=seen.ports, growth=seen.growth, changes_inputs=seen.changes_inputs
    )
    return replace(study, standard=standard), seen


def with_informative_setups(study: Study, progress: Progress, vary_weights: bool = True) -> Study:
    recipes = _search(study, study.sizes.working_batch(), progress, vary_weights).run()
    return replace(study, setups=tuple(recipe.setup(study.redrawn) for recipe in recipes))


def balanced_setup(study: Study, progress: Progress) -> Setup | None:
    """None if balancing its layers makes it chaotic. It leaves the reference with any weights."""
    recipe = _search(study, study.sizes.working(), progress, True).steady_when_balanced()
    return recipe.setup(study.redrawn) if recipe else None


def _with_other_weights(first: Study) -> Study:
    if first.problem.alone:  # only the weights that will be served are of interest
        return replace(first, redrawn=first.served_weights)
    if not first.variable_keys:
        return first
    return replace(first, redrawn=redraw(first.reference, first.stock.state))


def _learn(study: Study, progress: Progress) -> Traits:
    reference, maker = study.reference, study.maker
    progress("running the reference", False)
    study, seen = with_outputs(study)
    if seen.unfollowed_bits and not study.problem.alone:
        raise Inconclusive(
            f"The reference {seen.unfollowed_bits}, which its run in float64 cannot follow. Have "
            "it read bits only by x.float().view(torch.int32), and change neither in place."
        )
    if seen.asserts_on_floats:
        distrust_floats(reference, maker.stock[0])
    progress("looking for the sizes that the reference takes", False)
    study = replace(study, sizes=find_free_sizes(reference, maker, study.standard.growth))
    search = _search(study, study.sizes.working_batch(), progress, not study.problem.alone)
    recipes = search.run()
    sizes = with_small_sizes(
        study.sizes, lambda changes: _search(study, changes, progress, False).score(recipes[0])[0]
    )
    weights, style = recipes[0].setup(study.redrawn)
    reference.load_state_dict(weights.state)
    check_declared(reference, maker, sizes)
    standard = study.standard
    if not (varying := sized_by_values(reference, maker, style, sizes.shapes(sizes.working()))):
        standard = with_batch_axes(standard, reference, maker, sizes, style, seen.shapes)
    return Traits(
        sizes=sizes,
        standard=standard,
        recipes=tuple(recipes),
        output_shapes=seen.shapes,
        sized_by_values=varying,
        asserts_on_floats=seen.asserts_on_floats,
    )


def _search(
    study: Study, sizes: Mapping[str, int], progress: Progress, vary_weights: bool
) -> Search:
    def draw(style: Style, seed: int) -> Inputs:
        progress("looking for informative cases", False)
        return study.maker.draw(style, study.sizes.shapes(sizes), seed)

    return Search(study.reference, study.redrawn, draw, vary_weights)
