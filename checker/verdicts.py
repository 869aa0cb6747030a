"""Remember a pass in the cache folder, for as long as nothing that could change it has changed.

An entry's name is a digest of all that is known before the model is loaded. It holds digests of
what only the check could see: the files that the model read, and the model as it was constructed.
It also holds the graphs of a compiled model, as the check ran them.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import platform
import sys
import sysconfig
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from fusedserve.kernels.cache import cache_root
from fusedserve.models.config.entries import PairEntry, is_exported
from fusedserve.models.config.revisions import digest_of, entry_digest, file_digest, own_code_digest
from fusedserve.models.config.sources import find_sources
from fusedserve.models.devices import driver_version
from fusedserve.models.signature import Shapes
from fusedserve.models.weights import WeightsError

from .report import Report, Verdict
from .study import Study

_NUMERIC_VARIABLES = (
    "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCHDYNAMO_DISABLE",
    "TORCH_COMPILE_DISABLE", "TRITON_F32_DEFAULT", "TRITON_INTERPRET",
)  # fmt: skip


class Pass(BaseModel):
    model_config = ConfigDict(
        frozen=True, ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64"
    )

    report: Report
    files: dict[str, str]  # digests, by their paths from the reference's folder
    model: str  # see `model_digest`
    graphs: list[tuple[Shapes, bytes]] = []  # see `Compiler.stored`


def key_of(entry: PairEntry, device: torch.device) -> str:
    """Raises OSError or WeightsError if one of the entry's files is unreadable."""
    variables = [os.environ.get(name) for name in _NUMERIC_VARIABLES]
    place = device.index if entry.compile else None  # a stored graph names its GPU by number
    return digest_of([entry_digest(entry), _software(), _hardware(device), variables, place])


def recall(key: str, entry: PairEntry) -> Pass | None:
    """The caller must still compare `model` with the model that it builds."""
    try:
        document = json.loads(_path(key).read_bytes())
        if document["checksum"] != digest_of([key, document["pass"]]):
            return None
        found = Pass.model_validate(document["pass"])
        now = {name: file_digest(entry.reference.parent / name) for name in found.files}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return found if now == found.files else None


def model_digest(entry: PairEntry, built: nn.Module, state: Mapping[str, Tensor]) -> str:
    """Of a reference that has not yet run: a constructor may get weights and sizes anywhere."""
    digest = hashlib.sha256()
    tensors = {} if entry.weights else dict(state)
    tensors |= {key: value for key, value in built.named_buffers() if key not in state}
    for name, part in built.named_modules():
        numbers = {k: v for k, v in vars(part).items() if isinstance(v, int | float)}
        digest.update(repr((name, type(part).__qualname__, numbers)).encode())
        tensors |= {f"{name}.{k}": v for k, v in vars(part).items() if isinstance(v, Tensor)}
    for key, tensor in tensors.items():
        values = tensor.detach().to_dense().cpu().contiguous().view(-1)
        digest.update(repr((key, tensor.shape, tensor.dtype)).encode())
        digest.update(values.view(torch.uint8).numpy().data if values.numel() else b"")
    return digest.hexdigest()


class Memo:
    """Watches one check from its start, in the check's own process, and remembers a pass."""

    def __init__(self, entry: PairEntry, device: torch.device) -> None:
        self._entry, self._device, self._key = entry, device, ""
        with contextlib.suppress(OSError, WeightsError):  # the check says what is unreadable
            self._key = key_of(entry, device)
            _path(self._key).unlink()  # as this check may not pass
        self._start, self._modules = time.time(), set(sys.modules)
        self._read: set[str] = set()
        self._written: set[str] = set()
        sys.addaudithook(self._note)

    def keep(self, report: Report, study: Study, checked: nn.Module) -> None:
        if report.verdict is not Verdict.PASSED:
            return
        entry = self._entry
        try:
            model = model_digest(entry, study.problem.build_reference(), study.stock.state)
            graphs = _graphs_of(checked, study) if entry.compile else []
            report = replace(report, timing=None)
            found = Pass(report=report, files=self._files(), model=model, graphs=graphs)
            if key_of(entry, self._device) == self._key:
                _write(self._key, json.loads(found.model_dump_json()))
        except (OSError, ValueError, RuntimeError) as error:
            message = "The verdict on %s cannot be remembered, so it will be checked again: %s"
            logging.getLogger("fusedserve").warning(message, report.name, error)

    def _note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            reads = arguments[2] & os.O_ACCMODE == os.O_RDONLY
            (self._read if reads else self._written).add(os.path.abspath(os.fsdecode(arguments[0])))

    def _files(self) -> dict[str, str]:
        own = [path.absolute() for path in (self._entry.reference, self._entry.candidate) if path]
        folders = [os.path.abspath(path.parent) for path in own]
        known = {*find_sources(*(path for path in own if not is_exported(path))).texts, *own}
        skipped = self._written | set(map(os.path.abspath, known))
        libraries = [*_library_folders(), Path(__file__).parents[1], cache_root().absolute()]

        def is_the_models(file: str) -> bool:
            is_library = any(map(Path(file).is_relative_to, libraries)) or "__pycache__" in file
            return not is_library and file not in skipped and os.path.isfile(file)

        files, imported = {}, set(self._imported())
        for file in filter(is_the_models, self._read | imported):
            is_new = os.path.getmtime(file) >= self._start
            if any(map(Path(file).is_relative_to, folders)):  # and so moves with the model
                name = os.path.relpath(file, folders[0])
                files[name] = "changed during the check" if is_new else file_digest(Path(file))
            elif file in imported and not is_new:  # or it is generated code
                files[file] = file_digest(Path(file))
        return files

    def _imported(self) -> Iterator[str]:
        for name in set(sys.modules) - self._modules:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str) and not name.startswith("torch."):
                yield os.path.abspath(file)


def _graphs_of(checked: nn.Module, study: Study) -> list[tuple[Shapes, bytes]]:
    from .subject.compiled import Compiled  # Dynamo is slow to import

    assert isinstance(checked, Compiled)
    return checked.compiler.stored(checked.module, study.maker.stock[0])


def _path(key: str) -> Path:
    return cache_root() / "verdicts" / f"{key}.json"


def _write(key: str, found: object) -> None:
    path = _path(key)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(json.dumps({"checksum": digest_of([key, found]), "pass": found}))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@functools.cache
def _software() -> object:
    """Every installed package, since a model may import any."""
    packages = {info.name for folder in _library_folders() for info in folder.glob("*.dist-info")}
    return own_code_digest(), sys.version, torch.__version__, sorted(packages)


def _library_folders() -> list[Path]:
    # setuptools adds its _vendor folder to the path once anything is compiled.
    folders = [folder for folder in map(Path, sys.path) if folder.name != "_vendor"]
    installed = [folder for folder in folders if any(folder.glob("*.dist-info"))]
    return [Path(sysconfig.get_path("stdlib")), *installed]


def _hardware(device: torch.device) -> object:
    if device.type != "cuda":
        return platform.machine(), torch.backends.cpu.get_cpu_capability()
    gpu = torch.cuda.get_device_properties(device)
    return gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, driver_version()
