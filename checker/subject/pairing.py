"""Find the candidate's name for each of the reference's weights."""

import collections
import itertools
import math
from typing import NamedTuple

import torch

from fusedserve.models.weights import State

_MOST_GUESSES = 48


class Pairing(NamedTuple):
    names: dict[str, str]  # the candidate's, where they differ
    guessed: bool = False  # some go by shape, and not by name or value
    lacking: bool = False  # for some, the candidate holds nothing at all


def pair(ours: State, theirs: State, needed: list[str]) -> Pairing | None:
    """Both were built under one seed. None if a weight has no match, but may be packed."""
    same = {key for key in ours.keys() & theirs.keys() if same_layout(ours[key], theirs[key])}
    missing = [key for key in ours if key not in same and (key in needed or key in theirs)]
    spare = {name: value for name, value in theirs.items() if name not in same}
    names: dict[str, str] = {}
    for key in missing:
        twins = [name for name, value in spare.items() if _is_twin(value, ours[key])]
        if len(twins) > 1:
            twins = [name for name in twins if leaf_of(name) == leaf_of(key)]
        if len(twins) == 1:
            names[key] = twins[0]
            del spare[twins[0]]

    alike = collections.defaultdict(list)
    for key in missing:
        if key not in names:
            alike[_layout(ours[key]), leaf_of(key)].append(key)
    lacking = []
    for (shape, leaf), keys in alike.items():
        shaped = [name for name, value in spare.items() if _layout(value) == shape]
        named = [name for name in shaped if leaf in leaf_of(name)]  # as in `conv_weight`
        if len(matches := named or shaped) < len(keys):
            lacking += keys
            continue
        for key, name in zip(keys, matches, strict=False):  # in the order in which they were made
            names[key] = name
            del spare[name]
    # A single number may be kept as a Python float.
    if lacking and (spare or any(ours[key].numel() == 1 for key in lacking)):
        return None
    return Pairing(names, sum(map(len, alike.values())) > len(lacking), bool(lacking))


def other_guesses(ours: State, theirs: State, pairing: Pairing) -> list[dict[str, str]] | None:
    """The other ways to pair tensors that only their shapes speak for. None if there are too many.

    A name that both use counts as a guess too, beside another: `bias` may be `gemm.bias`.
    """
    alike: dict[object, list[str]] = collections.defaultdict(list)
    for key, value in ours.items():
        other = theirs.get(pairing.names.get(key, key))
        if other is None or not same_layout(value, other):
            continue
        if not _is_twin(other, value):
            alike[_layout(value), None].append(key)
        elif key in pairing.names:  # such as two gains, which both start as ones
            alike[_layout(value), float(value.sum())].append(key)
    groups = [keys for keys in alike.values() if pairing.names.keys() & keys]
    if math.prod(math.factorial(len(keys)) for keys in groups) > _MOST_GUESSES:
        return None
    keys = list(itertools.chain(*groups))
    orders = (itertools.permutations(pairing.names.get(k, k) for k in group) for group in groups)
    guesses = (
        pairing.names | dict(zip(keys, itertools.chain(*order), strict=True))
        for order in itertools.product(*orders)
    )
    return [{k: name for k, name in guess.items() if k != name} for guess in guesses][1:]


def drawn_squares(ours: State, theirs: State, names: dict[str, str]) -> list[str]:
    """The square matrices that were paired with one of other values and another name."""
    return [
        key
        for key, name in names.items()
        if ours[key].dim() == 2
        and ours[key].shape == ours[key].T.shape
        and not _is_twin(theirs[name], ours[key])
    ]


def same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    """A bias of shape (C, 1, 1) is often kept as (C,)."""
    return _layout(first) == _layout(second)


def _layout(values: torch.Tensor) -> tuple[int, ...]:
    return tuple(size for size in values.shape if size != 1)


def _is_twin(first: torch.Tensor, second: torch.Tensor) -> bool:
    return same_layout(first, second) and torch.equal(first, second.to(first).reshape(first.shape))


def leaf_of(key: str) -> str:
    return key.rpartition(".")[2]
