"""A model is built on the host, so its weights would cross the bus twice for each new candidate."""

from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from ..judge.outputs import tensors_in
from ..judge.selection import operation_name

_READ_NO_VALUES = {
    "__get__", "__set__", "detach", "dim", "size", "numel", "is_contiguous", "is_floating_point",
    "is_complex", "requires_grad_", "_has_compatible_shallow_copy_type",
}  # fmt: skip


class DeferredCopies(TorchFunctionMode):
    """Puts off each copy of one of `sources` into a host tensor, until that is read.

    A tensor that is moved before then gets its values straight from the source. An extension that
    reads one inside the block is not seen, and meets its old values.
    """

    def __init__(self, sources: Iterable[Tensor]) -> None:
        super().__init__()
        self._sources = set(map(_storage, sources)) - {None}  # which nothing writes to
        self._pending: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()

    def values_of(self, x: Tensor) -> Tensor:
        """To be read, and not kept: its source, if that has yet to be copied."""
        with torch._C.DisableTorchFunction():
            source = self._source_of(x)
        return x if source is None else source

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        for storage in [*self._pending]:
            self._fill(storage)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = operation_name(func), kwargs or {}
        if name in _READ_NO_VALUES or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if name == "copy_" and len(args) == 2 and self._may_defer(*args):
            self._pending[args[0].untyped_storage()] = args[1]
            torch.autograd.graph.increment_version(args[0])  # by which a model may see a load
            return args[0]
        moves = name in ("to", "cuda") and "memory_format" not in kwargs
        if moves and (source := self._source_of(args[0])) is not None:
            like = func(args[0].new_empty(0), *args[1:], **kwargs)
            if not like.is_cpu or like.dtype != source.dtype:
                return source.to(like, copy=True)
        for storage in map(_storage, tensors_in([*args, *kwargs.values()])):
            if storage in self._pending:
                self._fill(storage)
        return func(*args, **kwargs)

    def _may_defer(self, target: Tensor, source: object) -> bool:
        return (
            isinstance(source, Tensor)
            and _storage(source) in self._sources
            and source.is_contiguous()
            and (source.shape, source.dtype) == (target.shape, target.dtype)
            and target.is_cpu
            and _is_whole(target)
        )

    def _source_of(self, x: Tensor) -> Tensor | None:
        if _storage(x) not in self._pending or not _is_whole(x):
            return None
        source = self._pending[x.untyped_storage()]
        return source.view(x.shape) if source.dtype == x.dtype else None

    def _fill(self, storage: UntypedStorage) -> None:
        source = self._pending.pop(storage)
        torch.empty(0, dtype=source.dtype, device="cpu").set_(storage).copy_(source.view(-1))


def _storage(x: Tensor) -> Any:
    """None if it has none."""
    is_plain = not nn.parameter.is_lazy(x) and x.layout is torch.strided and not x.is_nested
    return x.untyped_storage() if is_plain else None


def _is_whole(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, nn.Parameter) and _storage(x) is not None
    return is_plain and x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes() > 0
