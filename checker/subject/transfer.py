"""Find the way in which the reference's weights reach the candidate."""

import copy
import functools
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from fusedserve.models.base.precision import STORAGE_TYPES
from fusedserve.models.weights import State

from ..cases.case import Case, Weights
from ..contract import Route, Transfer
from ..evidence import Evidence
from ..judge.oracle import finite
from ..judge.outputs import Outputs, tensors_in
from ..report import Inconclusive, listed
from ..study import Study
from .candidate import Candidate
from .pairing import drawn_squares, leaf_of, other_guesses, pair
from .problem import SEED

NO_CHECKPOINT_BY_SEED = "A checkpoint cannot be loaded: ModelNew takes its weights only by seed."

# Distances between outputs, as shares of the spread.
_EXACT = 3e-5
_CLOSE = 0.05  # any rounding is nearer than this, and other weights are further
_SAMPLE = 2**18


def find(study: Study, candidate: Candidate, matches_by_seed: bool) -> Transfer:
    """Leaves the candidate with the last one that it tried, so give it the result.

    Raises Inconclusive if it computes with weights of its own that cannot be replaced.
    """
    if len(study.standard.names) > 1:
        result = study.reference(*study.maker.example(0))
        candidate.reference_gives_tuple = isinstance(result, tuple | list)
        del result
    by_seed, stock = Transfer(Route.SEED), study.stock.state
    candidate.transfer = by_seed
    candidate.load(study.stock)
    saved = _saved(candidate.module)
    # A reference with aliases of its own needs a partner for each.
    aliases = set() if _aliases(study.reference, {}) else _aliases(candidate.module, stock)
    seeded = {key: value.cpu() for key, value in saved.items() if key not in aliases}
    holds_others = bool(_held(candidate.module).keys() - saved.keys())
    del saved
    pairing = pair(stock, seeded, study.variable_keys)
    if pairing and pairing.lacking and holds_others:
        pairing = None  # they may be in those
    if not study.variable_keys:
        return Transfer(Route.STATE_DICT, pairing.names) if pairing else by_seed
    routes = [Route.STATE_DICT, Route.CONSTRUCTION] if pairing else [Route.CONSTRUCTION]
    options = [Transfer(route, pairing.names if pairing else {}) for route in routes]
    # It is drawn anew for each run, since there may be no room for a copy.
    case = functools.partial(study.case, candidate, study.style, {}, seed=next(candidate.seeds))
    trial = _Trial(study, candidate, case, study.weights)
    errors = [trial.error(options[0])]
    if errors[0] <= _EXACT:
        return options[0]
    guesses = other_guesses(stock, seeded, pairing) if pairing and pairing.guessed else []
    for names in guesses if guesses and not errors[0] < _CLOSE else ():
        if (error := trial.error(Transfer(Route.STATE_DICT, names))) < min(errors[0], _CLOSE):
            options, errors = [Transfer(route, names) for route in routes], [error]
    errors += map(trial.error, options[1:])
    if errors[-1] < errors[0] / 2:
        options.reverse()

    seed_error = _Trial(study, candidate, case, study.stock).error(by_seed)
    matches_by_seed |= seed_error < _CLOSE
    is_sure = pairing is not None and not pairing.guessed
    as_good = is_sure or not matches_by_seed or min(errors) <= 10 * seed_error + _EXACT
    # Where the input fades away under stock weights, as in a deep model, anything matches by seed.
    as_good = as_good or _fades_away(study, candidate)
    if min(errors) < _CLOSE and as_good and trial.replaces_all(options[0]):
        return options[0]
    # Under the same name it may keep something else, such as the transpose.
    shared = stock.keys() & seeded.keys()
    is_plain = is_sure and all(
        torch.equal(stock[k].to(seeded[k]).squeeze(), seeded[k].squeeze()) for k in shared
    )
    if matches_by_seed and not is_plain:
        return by_seed
    if pairing and not min(errors) < _CLOSE:
        for names in (pairing.names, *(guesses or ())):
            _rule_out_transposes(trial, names, drawn_squares(stock, seeded, names))
    # Either it is wrong, or some weights never arrive.
    for transfer in options if pairing and guesses is not None else ():
        if trial.replaces_all(transfer):
            return transfer
    if not matches_by_seed and (own := _own_draws(study, candidate)):
        raise Inconclusive(
            f"The reference's weights cannot be put into ModelNew, which draws its own for "
            f"{listed(own)}, so their outputs cannot be compared. Give its parameters the "
            f"reference's names and shapes ({listed(study.variable_keys)}), or build the "
            "reference's layers first, in the same order, and derive its tensors from those."
        )
    return by_seed


def _fades_away(study: Study, candidate: Candidate) -> bool:
    study.reference.load_state_dict(study.stock.state)
    cases = (study.case(candidate, study.style, study.sizes.working()) for _ in range(2))
    first, second = (_sample(Outputs.of(study.reference(*case.inputs))) for case in cases)
    return _apart(first, second, first) <= _EXACT


def _rule_out_transposes(trial: "_Trial", names: dict[str, str], keys: list[str]) -> None:
    """Of a square matrix that it draws itself, nothing says which way round it is kept."""
    if keys and trial.transposing(keys).error(Transfer(Route.STATE_DICT, names)) < _CLOSE:
        theirs = listed([names[key] for key in keys])
        raise Inconclusive(
            f"ModelNew draws its own {theirs}, and matches only if that is taken as the transpose "
            f"of the reference's {listed(keys)}. If that is meant, build the reference's layer and "
            "transpose its weight. If not, the kernel has its strides the wrong way round."
        )


class _Trial:
    """How near each route comes. The judge would fail a good one for the kernel's own rounding."""

    def __init__(
        self, study: Study, candidate: Candidate, case: Callable[[], Case], weights: Weights
    ) -> None:
        self._candidate, self._case, self._weights = candidate, case, weights
        study.reference.load_state_dict(weights.state)
        self._want = _sample(Outputs.of(study.reference(*case().inputs)))

    def error(self, transfer: Transfer) -> float:
        return _apart(self._output(transfer, SEED), self._want, self._want)

    def transposing(self, keys: list[str]) -> Self:
        trial, state = copy.copy(self), self._weights.state
        trial._weights = self._weights._replace(state=state | {key: state[key].T for key in keys})
        return trial

    def replaces_all(self, transfer: Transfer) -> bool:
        """If it still uses weights that its constructor drew, its output changes with the seed."""
        first, other, again = (self._output(transfer, seed) for seed in (SEED, SEED + 1, SEED))
        apart = functools.partial(_apart, first, wanted=self._want)
        return apart(other) <= 0.01 * apart(self._want) + 10 * apart(again) + _EXACT

    def _output(self, transfer: Transfer, seed: int) -> list[Tensor]:
        candidate = self._candidate
        candidate.transfer = transfer
        candidate.load(self._weights, seed)
        case = self._case()
        with candidate.guard(case.about):
            got = candidate.forward(case.inputs, case.about)
        return _sample(got)


def _apart(first: list[Tensor], second: list[Tensor], wanted: list[Tensor]) -> float:
    """An output of another size tells nothing here. The first probe reports it."""
    shares = (
        float((a - b).norm()) / (float((want - want.mean()).norm() or want.norm()) or 1.0)
        for a, b, want in zip(first, second, wanted, strict=True)
        if a.shape == b.shape == want.shape
    )
    return max(shares, default=0.0)


def _sample(outputs: Outputs) -> list[Tensor]:
    strided = (y.flatten()[:: y.numel() // _SAMPLE | 1] for y in outputs.values())
    return [finite(y.to("cpu", torch.float64)) for y in strided]


def _own_draws(study: Study, candidate: Candidate) -> list[str]:
    """Its tensors that change with the seed, and hold other values than the reference's do."""

    def samples(seed: int) -> dict[str, Tensor]:
        candidate.renew(seed)
        held = _held(candidate.module)
        return {name: x[x != 0][:64].to("cpu", torch.float32) for name, x in held.items()}

    def is_the_references(values: Tensor) -> bool:
        weights = (study.stock.state[key].float() for key in study.variable_keys)
        met = torch.cat([w[torch.isin(w, values.to(w.device))].cpu() for w in weights])
        return bool(torch.isin(values, met).all())

    candidate.transfer = Transfer(Route.SEED)
    first, second = samples(SEED), samples(SEED + 1)
    drawn = [name for name, x in first.items() if not torch.equal(x, second.get(name, x))]
    return [name for name in drawn if not is_the_references(first[name])]


def holds_half_types(candidate: Candidate) -> bool:
    return any(x.dtype in STORAGE_TYPES.values() for x in _held(candidate.module).values())


def _saved(module: nn.Module) -> dict[str, Tensor]:
    """Without its extra state, which may be any object."""
    return {key: x for key, x in module.state_dict().items() if isinstance(x, Tensor)}


def _aliases(module: nn.Module, preferred: State) -> set[str]:
    """Further names of a tensor, as when a layer is both an attribute and in a Sequential."""
    state = module.state_dict(keep_vars=True)
    leaves = set(map(leaf_of, preferred))
    keys = sorted(state, key=lambda key: (key not in preferred, leaf_of(key) not in leaves))
    first = {id(state[key]): key for key in reversed(keys)}
    return state.keys() - first.values() - preferred.keys()


def _held(module: nn.Module) -> dict[str, Tensor]:
    """Also the tensors that are in no state_dict."""
    held = _saved(module) | dict(module.named_buffers())
    for prefix, part in module.named_modules():
        for name, value in vars(part).items():
            held |= {f"{prefix}.{name}".lstrip("."): x for x in tensors_in([value])}
    return held


def describe(study: Study, candidate: Candidate) -> Evidence:
    weights = _in_words(candidate.transfer) if study.stock.state else "there are none"
    return Evidence(weights=weights, untested=_left_untested(study, candidate.transfer))


def _in_words(transfer: Transfer) -> str:
    if transfer.route is Route.SEED:
        return "by seed: ModelNew does not take the reference's state_dict"
    if transfer.route is Route.CONSTRUCTION:
        return "by seed, with new values put in during construction, as ModelNew packs them then"
    if not transfer.names:
        return "by state_dict"
    pairs = listed([f"{ours} as {theirs}" for ours, theirs in transfer.names.items()], most=4)
    return f"by state_dict, matched by their values under one seed or by shape and name: {pairs}"


def _left_untested(study: Study, transfer: Transfer) -> list[str]:
    if transfer.route is Route.CONSTRUCTION or transfer.names:
        return ["Loading the reference's state_dict into a finished ModelNew, which does not work."]
    if transfer.route is Route.STATE_DICT:
        return []
    stock = study.stock.state
    constant = [k for k in study.variable_keys if stock[k].numel() > 1 and _is_constant(stock[k])]
    untested = [
        f"Any weights but those that seed {SEED} draws.",
        "Approximations, such as a tanh GELU, that are smaller than a TF32 convolution's error.",
    ]
    if constant:
        names = listed(constant)
        untested.append(f"Whether it uses these at all, as each starts as a constant: {names}.")
    return untested


def _is_constant(values: torch.Tensor) -> bool:
    return bool(values.min() == values.max())
