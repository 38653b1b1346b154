"""Triton kernels. A program takes one row of a contiguous tile, and works in fp32.

A row is `vectors` runs of 16 bytes, each of `VECTOR` logits; those past the last class are -inf.
Counting in runs is what shows the compiler that every load is aligned, whatever the vocabulary.
The formulas and the statistics are those of the objectives' `process` methods.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def _kernel(function: Callable[..., None]) -> Any:
    """Compiled once per dtype. Triton would compile again as sizes and offsets change alignment."""
    names = inspect.signature(function).parameters
    varying = [name for name in names if name != "tile" and not name.isupper()]
    return triton.jit(function, do_not_specialize=varying)


@triton.jit
def _load(row: tl.tensor, columns: tl.tensor, length: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, mask=columns < length, other=float("-inf")).to(tl.float32)


@triton.jit
def _store(row: tl.tensor, columns: tl.tensor, length: tl.tensor, values: tl.tensor) -> None:
    tl.store(row + columns, values.to(row.dtype.element_ty), mask=columns < length)


@triton.jit
def _gap(shifted_a: tl.tensor, shifted_b: tl.tensor) -> tl.tensor:
    # Equal also where both are -inf, whose difference would be NaN.
    equal = shifted_a == shifted_b
    return tl.where(equal, 0.0, shifted_a) - tl.where(equal, 0.0, shifted_b)


@triton.jit
def _softmax_factor(max_logit: tl.tensor, sum_exp: tl.tensor, z_loss: tl.tensor) -> tl.tensor:
    return 1 + 2 * z_loss * (max_logit + tl.log(sum_exp))


@_kernel
def measure_softmax(
    tile: tl.tensor,
    vectors: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    target_columns: tl.tensor,
    max_logits: tl.tensor,
    argmaxes: tl.tensor,
    sum_exps: tl.tensor,
    target_logits: tl.tensor,
    shifted_sums: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """One read of the row. Each lane keeps its own maximum, so threads meet only at the end."""
    index, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    row = tile + index * length
    lanes, within = tl.arange(0, LANES) * VECTOR, tl.arange(0, VECTOR)
    # Any logit of the row will do to take a large common offset out of the sum.
    pivot = tl.load(row).to(tl.float32)
    pivot = tl.where(pivot == float("-inf"), 0.0, pivot)
    # Finite, so that a lane which has met only -inf has a sum of 0, not NaN.
    lane_max = tl.full((LANES,), -3.4028234e38, tl.float32)
    lane_run = tl.zeros((LANES,), tl.int32)
    lane_sum_exp = tl.zeros((LANES,), tl.float32)
    lane_sum = tl.zeros((LANES,), tl.float32)
    for start in range(0, length, LANES * VECTOR):
        runs = start + lanes
        columns = runs[:, None] + within[None, :]
        logits = _load(row, columns, length)
        raised = tl.maximum(lane_max, tl.max(logits, 1))
        lane_run = tl.where(raised > lane_max, runs, lane_run)
        lane_sum_exp *= tl.exp(lane_max - raised)
        lane_sum_exp += tl.sum(tl.exp(logits - raised[:, None]), 1)
        lane_sum += tl.sum(tl.where(columns < width, logits - pivot, 0.0), 1)
        lane_max = raised
    max_logit = tl.max(lane_max, 0)
    run = tl.min(tl.where(lane_max == max_logit, lane_run, length), 0)
    candidates = _load(row, tl.multiple_of(run, VECTOR) + within, length)
    argmax = run + tl.min(tl.where(candidates == max_logit, within, VECTOR), 0)
    target_logit = tl.load(row + tl.load(target_columns + index % height))
    tl.store(max_logits + index, max_logit)
    tl.store(argmaxes + index, argmax.to(tl.int64))
    tl.store(sum_exps + index, tl.sum(lane_sum_exp * tl.exp(lane_max - max_logit), 0))
    tl.store(target_logits + index, target_logit.to(tl.float32))
    shift = tl.where(max_logit > -3.4e38, pivot - max_logit, 0.0)
    tl.store(shifted_sums + index, tl.sum(lane_sum, 0) + shift * width)


@_kernel
def cross_entropy_gradient(
    tile: tl.tensor,
    vectors: tl.tensor,
    upstreams: tl.tensor,
    upstream_stride: tl.tensor,
    classes: tl.tensor,
    first_class: tl.tensor,
    on: tl.tensor,
    off: tl.tensor,
    z_loss: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    index, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    row = tile + index * length
    upstream = tl.load(upstreams + index * upstream_stride)
    target = (tl.load(classes + index) - first_class).to(tl.int32)
    max_logit, sum_exp = tl.load(max_logits + index), tl.load(sum_exps + index)
    factor = _softmax_factor(max_logit, sum_exp, z_loss) / sum_exp
    for start in range(0, length, LANES * VECTOR):
        columns = start + tl.arange(0, LANES * VECTOR)
        gradient = tl.exp(_load(row, columns, length) - max_logit) * factor
        _store(row, columns, length, (gradient - tl.where(columns == target, on, off)) * upstream)


@_kernel
def measure_divergence(
    tile: tl.tensor,
    vectors: tl.tensor,
    height: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    kls: tl.tensor,
    mean_gaps: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    a, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    b = a + height
    max_a, max_b = tl.load(max_logits + a), tl.load(max_logits + b)
    # A sum is 0 in a shard whose logits are all -inf, and at least 1 otherwise.
    scale_a = 1 / tl.maximum(tl.load(sum_exps + a), 1.0)
    scale_b = 1 / tl.maximum(tl.load(sum_exps + b), 1.0)
    kl = tl.zeros((LANES,), tl.float32)
    mean_gap = tl.zeros((LANES,), tl.float32)
    excess = tl.zeros((LANES,), tl.float32)
    block = tl.arange(0, LANES)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    for start in range(0, length, LANES * VECTOR):
        shifted_a = _load(tile + a * length, start + block, length) - max_a
        shifted_b = _load(tile + b * length, start + block, length) - max_b
        p, gap = tl.exp(shifted_a) * scale_a, _gap(shifted_a, shifted_b)
        difference = p - tl.exp(shifted_b) * scale_b
        kl += tl.sum(difference * gap, 1)
        mean_gap += tl.sum(p * gap, 1)
        excess += tl.sum(difference, 1)
    row_gap, rounding = tl.sum(mean_gap, 0), tl.sum(excess, 0)
    tl.store(kls + a, tl.sum(kl, 0) - rounding * tl.where(row_gap == float("inf"), 0.0, row_gap))
    tl.store(mean_gaps + a, row_gap + rounding)


@_kernel
def two_view_gradient(
    tile: tl.tensor,
    vectors: tl.tensor,
    upstreams: tl.tensor,
    upstream_stride: tl.tensor,
    classes: tl.tensor,
    first_class: tl.tensor,
    on: tl.tensor,
    off: tl.tensor,
    z_loss: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    height: tl.tensor,
    kls: tl.tensor,
    mean_gaps: tl.tensor,
    scored: tl.tensor,
    kl_weight: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    a, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    b = a + height
    upstream, target_class = tl.load(upstreams + a * upstream_stride), tl.load(classes + a)
    target = (target_class - first_class).to(tl.int32)
    max_a, max_b = tl.load(max_logits + a), tl.load(max_logits + b)
    sum_a, sum_b = tl.load(sum_exps + a), tl.load(sum_exps + b)
    scale_a, scale_b = 1 / sum_a, 1 / sum_b
    hard_a = tl.where((target_class >= 0) & (scored > 0), 1.0, 0.0)
    hard_b = tl.where((target_class >= 0) & (scored > 1), 1.0, 0.0)
    mean_gap_a = tl.load(mean_gaps + a)
    mean_gap_b = mean_gap_a - tl.load(kls + a)
    factor_a = hard_a * _softmax_factor(max_a, sum_a, z_loss) - kl_weight * mean_gap_a
    factor_b = hard_b * _softmax_factor(max_b, sum_b, z_loss) + kl_weight * mean_gap_b
    for start in range(0, length, LANES * VECTOR):
        columns = start + tl.arange(0, LANES * VECTOR)
        shifted_a = _load(tile + a * length, columns, length) - max_a
        shifted_b = _load(tile + b * length, columns, length) - max_b
        p, q = tl.exp(shifted_a) * scale_a, tl.exp(shifted_b) * scale_b
        gap, excess = kl_weight * _gap(shifted_a, shifted_b), kl_weight * (p - q)
        wanted = tl.where(columns == target, on, off)
        gradient_a = p * (factor_a + gap) + excess - hard_a * wanted
        gradient_b = q * (factor_b - gap) - excess - hard_b * wanted
        _store(tile + a * length, columns, length, gradient_a * upstream)
        _store(tile + b * length, columns, length, gradient_b * upstream)


@_kernel
def measure_distillation(
    tile: tl.tensor,
    vectors: tl.tensor,
    height: tl.tensor,
    max_logits: tl.tensor,
    soft_sum_exps: tl.tensor,
    kls: tl.tensor,
    inverse_temperature: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    student, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    teacher = student + height
    max_s, max_t = tl.load(max_logits + student), tl.load(max_logits + teacher)
    lane_s = tl.zeros((LANES,), tl.float32)
    lane_t = tl.zeros((LANES,), tl.float32)
    lane_gap = tl.zeros((LANES,), tl.float32)
    block = tl.arange(0, LANES)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    for start in range(0, length, LANES * VECTOR):
        s = (_load(tile + student * length, start + block, length) - max_s) * inverse_temperature
        t = (_load(tile + teacher * length, start + block, length) - max_t) * inverse_temperature
        exp_t = tl.exp(t)
        lane_s += tl.sum(tl.exp(s), 1)
        lane_t += tl.sum(exp_t, 1)
        # A class to which the teacher gives -inf adds nothing.
        lane_gap += tl.sum(exp_t * tl.where(exp_t == 0, 0.0, _gap(t, s)), 1)
    sum_s, sum_t = tl.sum(lane_s, 0), tl.sum(lane_t, 0)
    tl.store(soft_sum_exps + student, sum_s)
    tl.store(soft_sum_exps + teacher, sum_t)
    tl.store(kls + student, tl.sum(lane_gap, 0) / sum_t + tl.log(sum_s / sum_t))


@_kernel
def distillation_gradient(
    tile: tl.tensor,
    vectors: tl.tensor,
    upstreams: tl.tensor,
    upstream_stride: tl.tensor,
    classes: tl.tensor,
    first_class: tl.tensor,
    on: tl.tensor,
    off: tl.tensor,
    z_loss: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    height: tl.tensor,
    soft_sum_exps: tl.tensor,
    alpha: tl.tensor,
    inverse_temperature: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    student, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    teacher = student + height
    upstream = tl.load(upstreams + student * upstream_stride)
    target = (tl.load(classes + student) - first_class).to(tl.int32)
    max_s, max_t = tl.load(max_logits + student), tl.load(max_logits + teacher)
    sum_exp = tl.load(sum_exps + student)
    factor = _softmax_factor(max_s, sum_exp, z_loss) / sum_exp
    factor_s = alpha / (inverse_temperature * tl.load(soft_sum_exps + student))
    factor_t = alpha / (inverse_temperature * tl.load(soft_sum_exps + teacher))
    for start in range(0, length, LANES * VECTOR):
        columns = start + tl.arange(0, LANES * VECTOR)
        s = _load(tile + student * length, columns, length) - max_s
        t = _load(tile + teacher * length, columns, length) - max_t
        hard = tl.exp(s) * factor - tl.where(columns == target, on, off)
        soft = tl.exp(s * inverse_temperature) * factor_s
        soft -= tl.exp(t * inverse_temperature) * factor_t
        _store(tile + student * length, columns, length, ((1 - alpha) * hard + soft) * upstream)
