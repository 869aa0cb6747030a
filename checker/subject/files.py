"""Load a reference and a candidate written to KernelBench's convention. Both are trusted code."""

import functools
import hashlib
import os
import re
import shutil
import sys
import types
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fusedserve.kernels.cache import cache_root
from fusedserve.models.config.entries import PairEntry, is_exported
from fusedserve.models.config.sources import find_sources

from ..report import Misuse, brief
from .imports import Package, forget_outsiders
from .packing import Packing, is_plainly_flat
from .problem import SEED, Problem, seed_everything, with_floats

Factory = Callable[..., nn.Module]

_EXTENSIONS = "TORCH_EXTENSIONS_DIR"
_CHOSEN_EXTENSIONS = os.environ.get(_EXTENSIONS)
_ASKS_FOR_THE_DEVICE = re.compile(
    rb"\bis_cuda\b|cuda\.(is_available|amp)|(==|!=|autocast\(|device_type ?=) ?['\"](cuda|cpu)"
)


def digest(entry: PairEntry) -> str:
    try:
        sources = [path.read_bytes() for path in (entry.reference, entry.candidate) if path]
    except OSError as error:
        raise Misuse(f"{error.filename} cannot be read: {error.strerror}.") from None
    return hashlib.sha256(b"\0".join(sources)).hexdigest()


def asks_for_its_device(candidate: Path) -> bool:
    """If so it may take another path on a GPU."""
    return any(map(_ASKS_FOR_THE_DEVICE.search, find_sources(candidate).texts.values()))


def extensions_folder(source_digest: str) -> Path:
    """One for each pair: `load_inline` goes by a name, which unrelated candidates often share."""
    return Path(_CHOSEN_EXTENSIONS or cache_root() / "extensions", source_digest[:16]).absolute()


class Files:
    """One load of an entry's files. Keep it for as long as their code may run."""

    def __init__(self, entry: PairEntry) -> None:
        self._entry = entry
        paths = [p for p in (entry.reference, entry.candidate) if p and not is_exported(p)]
        try:
            self.sources = find_sources(*paths)
        except OSError as error:
            raise Misuse(f"{error.filename} cannot be read: {error.strerror}.") from None
        self._packages: dict[Path, Package] = {}
        self._reference: types.ModuleType | None = None
        forget_outsiders()

    @property
    def summary(self) -> str:
        """The first line of the model's docstring, or else a file's name."""
        written = self._reference and self._reference.Model.__doc__
        name = (self._entry.candidate or self._entry.reference).name
        return (written or name).strip().partition("\n")[0]

    def problem(self, device: torch.device, training: bool) -> Problem:
        """Runs the reference's file, and none of the candidate's code."""
        entry = self._entry
        try:
            problem = self._exported(device) if is_exported(entry.reference) else self._own(device)
        except (Misuse, torch.OutOfMemoryError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise Misuse(f"{entry.reference} does not load: {brief(error)}") from error
        alone = not (entry.candidate or entry.compile)
        examples = functools.partial(self._examples, problem)
        return replace(
            problem, get_inputs=examples, training=training, dtype=entry.dtype, alone=alone
        )

    def candidate(self) -> types.ModuleType:
        """After `problem`."""
        entry, reference, shared = self._entry, self._reference, {}
        assert entry.candidate
        if reference:
            # KernelBench runs both in one namespace, and candidates rely on the reference's sizes.
            shared = {k: v for k, v in vars(reference).items() if k[:2] != "__" and k != "ModelNew"}
            if entry.reference.stem not in sys.modules:
                self._package(entry.candidate).share(entry.reference.stem, reference)
        return self._execute(entry.candidate, shared)

    def _own(self, device: torch.device) -> Problem:
        entry = self._entry
        module = self._reference = self._execute(entry.reference, {})
        require(module, entry.reference, "Model", "get_inputs")
        return Problem(
            functools.partial(self._construct, module.Model),
            module.get_inputs,
            getattr(module, "get_init_inputs", list),
            device,
            inputs=entry.inputs,
            sizes=entry.sizes,
            packing=_packing(module, self.sources.texts[entry.reference.absolute()]),
        )

    def _examples(self, problem: Problem) -> list[Any]:
        return with_floats(problem.packing.flat(problem.get_inputs()), self._entry.dtype)

    def _exported(self, device: torch.device) -> Problem:
        from .exported import exported_problem  # torch.export takes a second to import

        return exported_problem(self._entry, device)

    def _construct(self, model_class: Factory, *arguments: Any, **options: Any) -> nn.Module:
        with self._package(self._entry.reference).on_path():
            return model_class(*arguments, **options)

    def _execute(self, path: Path, names: Mapping[str, Any]) -> types.ModuleType:
        os.environ[_EXTENSIONS] = str(extensions_folder(digest(self._entry)))
        if not shutil.which("ninja"):  # pip puts it beside an interpreter that may be off the path
            folders = [*os.get_exec_path(), os.path.dirname(sys.executable)]
            os.environ["PATH"] = os.pathsep.join(dict.fromkeys(folders))
        return self._package(path).execute(path.absolute(), names)

    def _package(self, path: Path) -> Package:
        folder = path.absolute().parent
        if folder not in self._packages:
            self._packages[folder] = Package(folder, self.sources.texts)
        return self._packages[folder]


def execute(path: Path, names: Mapping[str, Any]) -> types.ModuleType:
    """Run one file, which then stays loaded for as long as the process lives."""
    package = Package(path.absolute().parent, {})
    return package.execute(path.absolute(), {**names, "__loaded_by__": package})


def _packing(module: types.ModuleType, source: bytes) -> Packing:
    if is_plainly_flat(source):
        return Packing()
    seed_everything(SEED)
    try:
        return Packing.of(module.get_inputs())
    except Exception:  # the check meets it again, and reports it
        return Packing()


def require(module: types.ModuleType, path: Path, *names: str) -> None:
    if missing := [name for name in names if not callable(getattr(module, name, None))]:
        raise Misuse(
            f"{path} does not define {', '.join(missing)}. The reference comes first, with Model, "
            "get_inputs and get_init_inputs, and then the candidate, with ModelNew."
        )
