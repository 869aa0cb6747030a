"""The min over features of group_norm(linear(x)), + bias.

The norm and the min run on the accumulators. Float32 accuracy takes three float16 products, but
only each row's minimum survives: where it can be, a large batch is screened with one product, and
just the groups that its error bound cannot rule out get all three.
"""

from collections.abc import Callable

import torch
import triton.language as tl

from ..operands import Forward, GroupnormMin, dense
from . import tuning
from .broadcast import add_broadcast
from .gemm import exact, general, halves, screen
from .gemm.layer import Layer
from .gemm.rows import empty_rows, pack_rows
from .gemm.tile import read_minima
from .launch import Kernel, await_earlier_kernel, cdiv, device_function, power_of_two_from
from .plan import Buffer, Plan, Planned
from .weights import pad_channels

# Tensor cores truncate as they accumulate, so their error grows in step with the row's length.
_LONGEST_SCREENED = 32768
_WIDEST_SCREENED = 128
_FINISH_ROWS = tl.constexpr(128)
_FINISH_BIASES = tl.constexpr(32)


def prepare(operands: GroupnormMin) -> Forward:
    bias, tuned = dense(operands.bias.float()), tuning.for_device(operands.bias.device)
    find_minima = (_screened if _can_screen(operands) else general.prepare)(operands, tuned)
    is_usual = all(size == 1 for size in bias.shape[-2:])
    added = bias if is_usual else bias.new_zeros(1)

    def describe(plan: Plan) -> None:
        rows, minima = plan.input.shape[0], find_minima(plan)
        out = (plan.output if is_usual else plan.scratch)(*added.shape[:-2], rows, 1)
        plan.launch(
            _add_bias, cdiv(rows, _FINISH_ROWS.value) * cdiv(added.numel(), _FINISH_BIASES.value),
            minima, added, out, rows, added.numel(),
        )  # fmt: skip
        if not is_usual:
            add_broadcast(plan, out, bias)

    return Planned(describe, operands.weight.dtype)


def _can_screen(operands: GroupnormMin) -> bool:
    out_features, in_features = operands.weight.shape
    group = out_features // operands.num_groups
    fits = group == power_of_two_from(group) <= _WIDEST_SCREENED
    return fits and in_features <= _LONGEST_SCREENED and operands.weight.dtype == torch.float32


def _screened(operands: GroupnormMin, tuned: tuning.Tuning) -> Callable[[Plan], Buffer]:
    features = len(operands.weight)
    group = features // operands.num_groups
    weights = halves.split_weights(operands.weight)
    vectors = (operands.linear_bias, operands.norm_weight, operands.norm_bias)
    padded = [pad_channels(vector, len(weights.halves), 0.0) for vector in vectors]
    per_feature = torch.stack([weights.unscale, *padded, weights.sums])
    layer = Layer(weights.halves, per_feature, features, group, operands.eps, tuned)
    error_terms = screen.error_terms(weights.norms, group, tuned.truncation)
    small_batch = (
        tuned.gemm_small_batch if group <= tuned.gemm_small_batch["BLOCK_N"] else tuned.gemm
    )

    def describe(plan: Plan) -> Buffer:
        if plan.input.shape[0] <= tuning.SMALL_BATCH_ROWS:
            x = pack_rows(plan, layer.sizes["K"])
            exact.multiply_whole(plan, x, layer, small_batch)
        else:
            x = empty_rows(plan, layer.sizes["K"])
            candidates = screen.screen(plan, x, layer, error_terms)
            exact.redo(plan, x, layer, candidates)
            exact.multiply_whole(plan, x, layer, tuned.gemm, candidates)
        return x.minima

    return describe


@Kernel
def _add_bias(
    minima_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    rows: tl.int32, biases: tl.int32, STARTS_EARLY: tl.constexpr,
) -> None:  # fmt: skip
    await_earlier_kernel(STARTS_EARLY)
    if rows % 8 == 0:  # which shows the compiler that 16-byte stores are safe
        _add_to_tile(minima_ptr, bias_ptr, out_ptr, rows // 8 * 8, biases)
    else:
        _add_to_tile(minima_ptr, bias_ptr, out_ptr, rows, biases)


@device_function
def _add_to_tile(
    minima_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    rows: tl.tensor, biases: tl.tensor,
) -> None:  # fmt: skip
    row_blocks = tl.cdiv(rows, _FINISH_ROWS)
    row = (tl.program_id(0) % row_blocks * _FINISH_ROWS + tl.arange(0, _FINISH_ROWS))[None, :]
    index = tl.program_id(0) // row_blocks * _FINISH_BIASES + tl.arange(0, _FINISH_BIASES)[:, None]
    out = read_minima(minima_ptr + row, row < rows) + tl.load(bias_ptr + index, index < biases)
    tl.store(out_ptr + index.to(tl.int64) * rows + row, out, (index < biases) & (row < rows))
