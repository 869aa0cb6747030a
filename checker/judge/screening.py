"""A cheap test for an output that is so near eager PyTorch's that no judge could fail it.

A judge allows four times eager's own error, or else the promise. An output within half the promise
of eager's is therefore within the greater of the two, wherever the exact output lies.
"""

import torch
from torch import Tensor, nn

from fusedserve.models.base.precision import WORST_OVER_RMS

from .comparison import form_of
from .oracle import Inputs, run_eagerly
from .outputs import Outputs
from .standard import Standard

_OF_THE_PROMISE = 0.5


def is_near_eager(
    standard: Standard, reference: nn.Module, inputs: Inputs, name: str, got: Tensor
) -> bool:
    """False says nothing: it is also the answer for an output with NaN or an infinity in it."""
    method, precision = standard.method(reference, inputs, name), standard.precision
    how = standard.approximations, precision.level == "strict"
    parts = [Outputs.of(run_eagerly(reference, x, *how))[name] for x in method.slices(inputs)]
    eager = torch.cat(parts, method.output_batch_axis) if len(parts) > 1 else parts[0]
    if form_of(got) != form_of(eager):
        return False
    if not eager.is_floating_point():
        return torch.equal(got, eager)
    eager = eager.double()
    apart, rms = (got - eager).abs_(), eager.std(correction=0)
    share = _OF_THE_PROMISE * precision.spread_share
    # Each element's limit is at most that of `Elementwise`, and that on the worst error.
    each = eager.abs().clamp_(rms.clamp(max=1), rms).mul_(WORST_OVER_RMS * share)
    return bool((apart <= each).all() & (apart.square_().mean().sqrt() <= share * rms))
