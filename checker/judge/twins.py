"""A reference's high-precision copy."""

import torch
from torch import Tensor, nn

from .arithmetic import converted
from .pieces import elements, is_huge, is_large_matrix

# Each hands its weights, as they are, to one function.
_ONE_CALL = (
    *(nn.Linear, nn.Embedding, nn.MultiheadAttention, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Twins:
    """Keeps the copy for as long as the reference's weights stay as they are."""

    def __init__(self) -> None:
        self._kept: tuple[object, nn.Module] | None = None

    def of(self, reference: nn.Module, dtype: torch.dtype) -> nn.Module:
        def widened(weight: Tensor) -> Tensor:
            if weight.data_ptr() in shared:
                return weight
            return weight.to(dtype) if weight.is_floating_point() else weight.clone()

        tensors = [*reference.parameters(), *reference.buffers()]
        # These are widened as they are used, and a large matrix a piece at a time.
        layers = (m for m in reference.modules() if type(m) in _ONE_CALL)
        matrices = (w for m in layers for w in m.parameters() if w.dim() > 1)
        too_many = is_huge(elements(tensors))
        shared = {w.data_ptr() for w in matrices if too_many or is_large_matrix(w)}
        key = (reference, dtype, [0 if w.is_inference() else w._version for w in tensors])
        if self._kept is None or self._kept[0] != key:
            self._kept = None  # frees the last one first
            self._kept = key, converted(reference, widened)
        return self._kept[1]
