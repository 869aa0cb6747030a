"""Which candidate is to be checked against which reference."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..report import Misuse

_GENERATED = re.compile("level_([0-9]+)_problem_([0-9]+)_")  # by KernelBench's scripts


@dataclass
class Pairing:
    """`references` has each candidate's. It has several where the names cannot tell them apart."""

    references: dict[Path, list[Path]] = field(default_factory=dict)
    unpaired: list[Path] = field(default_factory=list)


def pair(reference: Path, candidates: Sequence[Path]) -> Pairing:
    """Each is a file or a folder."""
    if not reference.exists():
        raise Misuse(f"{reference} cannot be read: No such file or directory.")
    given: dict[Path, tuple[Path, Path]] = {}  # each file once, however it was spelt
    for target in candidates:
        listed = _listed(target, [reference]) if target.is_dir() else {target: Path(target.name)}
        for path, name in listed.items():
            given.setdefault(path.resolve(), (path, name))
    if reference.is_dir():
        pairing = _by_name(_listed(reference, candidates), dict(given.values()))
    else:
        if len(given) > 1:
            given.pop(reference.resolve(), None)  # as in `check reference.py *.py`
        pairing = Pairing()
        for path, _ in given.values():
            if path in candidates or _mentions(path, b"ModelNew"):
                pairing.references[path] = [reference]
            else:
                pairing.unpaired.append(path)
    if not pairing.references:
        rule = (
            "the name or the leading number of one in" if reference.is_dir() else "a ModelNew for"
        )
        folders = " or ".join(map(str, candidates))
        raise Misuse(f"Nothing to check: no Python file in {folders} has {rule} {reference}.")
    return pairing


def _listed(folder: Path, others: Sequence[Path]) -> dict[Path, Path]:
    """Its Python files, without those of the other side, each with its name within the folder."""
    inner = [path for path in map(Path.resolve, others) if folder.resolve() in path.parents]
    names = (path.relative_to(folder) for path in folder.rglob("*.[pP][yY]") if not path.is_dir())
    return {
        folder / name: name
        for name in sorted(names, key=_numerically)
        if not any(part.startswith((".", "__")) for part in name.parts)
        and not any(map((folder.resolve() / name).is_relative_to, inner))
    }


def _by_name(references: dict[Path, Path], candidates: dict[Path, Path]) -> Pairing:
    by_name = {name: [path] for path, name in references.items()}
    by_number, by_level = defaultdict(list), defaultdict(list)
    for path, name in references.items():
        if number := _leading_number(name):
            by_number[number].append(path)
            by_level[path.parent.resolve().name, number[1]].append(path)
    pairing = Pairing()
    for path, name in candidates.items():
        number = _leading_number(name)
        found = by_name.get(name) or (number and by_number.get(number))
        if not found and (generated := _GENERATED.match(name.name)):
            found = by_level.get((f"level{generated[1]}", int(generated[2])))
        # Both folders may have a utils.py.
        if found and (_mentions(path, b"ModelNew") or _mentions(found[0], b"Model")):
            pairing.references[path] = found
        else:
            pairing.unpaired.append(path)
    used = {path for found in pairing.references.values() for path in found}
    pairing.unpaired += [path for path in references if path not in used]
    return pairing


def _leading_number(name: Path) -> tuple[Path, int] | None:
    """With its subfolder, as each level of KernelBench counts from 1."""
    digits = re.match("[0-9]+", name.name)
    return (name.parent, int(digits[0])) if digits else None


def _numerically(name: Path) -> list[tuple[str, int]]:
    return [(text, int(digits or 0)) for text, digits in re.findall("([^0-9]*)([0-9]*)", str(name))]


def _mentions(path: Path, name: bytes) -> bool:
    """Otherwise it is a helper. One that cannot be read is left for its check to explain."""
    try:
        return name in path.read_bytes().replace(b"\0", b"")  # UTF-16 too
    except OSError:
        return True
