"""Triton kernels. A program takes one row of a contiguous tile, and works in fp32.

A row is `vectors` runs of 16 bytes, each of `VECTOR` logits; those past the last class are -inf.
Counting in runs is what shows the compiler that every load is aligned, whatever the vocabulary.
A tile holds VIEWS views, of which SCORED are scored, and then TEACHERS teachers. These are known at
compile time, so a term that is off costs nothing. The formulas and the statistics are those of
`SoftmaxObjective.process`.
"""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl


def _kernel(function: Callable[..., None]) -> Any:
    """Left to itself, Triton would compile again as sizes and offsets change alignment."""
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
    soft_sum_exps: tl.tensor,
    cooling: tl.tensor,
    SOFT: tl.constexpr,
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
    lane_soft = tl.zeros((LANES,), tl.float32)
    lane_sum = tl.zeros((LANES,), tl.float32)
    for start in range(0, length, LANES * VECTOR):
        runs = start + lanes
        columns = runs[:, None] + within[None, :]
        logits = _load(row, columns, length)
        raised = tl.maximum(lane_max, tl.max(logits, 1))
        lane_run = tl.where(raised > lane_max, runs, lane_run)
        lane_sum_exp *= tl.exp(lane_max - raised)
        lane_sum_exp += tl.sum(tl.exp(logits - raised[:, None]), 1)
        if SOFT:
            lane_soft *= tl.exp((lane_max - raised) * cooling)
            lane_soft += tl.sum(tl.exp((logits - raised[:, None]) * cooling), 1)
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
    if SOFT:
        soft_sum_exp = tl.sum(lane_soft * tl.exp((lane_max - max_logit) * cooling), 0)
        tl.store(soft_sum_exps + index, soft_sum_exp)
    tl.store(target_logits + index, target_logit.to(tl.float32))
    shift = tl.where(max_logit > -3.4e38, pivot - max_logit, 0.0)
    tl.store(shifted_sums + index, tl.sum(lane_sum, 0) + shift * width)


@triton.jit
def _ensemble(
    t: tl.tensor,
    row: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    height: tl.tensor,
    cooling: tl.tensor,
    TEACHERS: tl.constexpr,
) -> tl.tensor:
    """The teachers' mean probabilities. The first four arguments are the first teacher's."""
    for number in tl.static_range(1, TEACHERS):
        step = number * height.to(tl.int64)
        shifted = _load(row + step * length, columns, length) - tl.load(maxima + step)
        t += tl.exp(shifted * cooling) * (1 / tl.load(sums + step))
    return t * (1 / TEACHERS)


@_kernel
def measure_divergences(
    tile: tl.tensor,
    vectors: tl.tensor,
    height: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    soft_sum_exps: tl.tensor,
    cooling: tl.tensor,
    kls: tl.tensor,
    mean_gaps: tl.tensor,
    teacher_kls: tl.tensor,
    VIEWS: tl.constexpr,
    SCORED: tl.constexpr,
    TEACHERS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """One more read of a position's rows, now that their normalisers are known."""
    a, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    b, teacher = a + height, a + VIEWS * height
    max_a = tl.load(max_logits + a)
    if VIEWS == 2:
        max_b = tl.load(max_logits + b)
        # A sum is 0 in a shard whose logits are all -inf, and at least 1 otherwise.
        scale_a = 1 / tl.maximum(tl.load(sum_exps + a), 1.0)
        scale_b = 1 / tl.maximum(tl.load(sum_exps + b), 1.0)
    if TEACHERS > 0:
        row_t, maxima, sums = tile + teacher * length, max_logits + teacher, soft_sum_exps + teacher
        max_t, sum_t = tl.load(maxima), tl.load(sums)
        scale_t = 1 / sum_t
    kl = tl.zeros((LANES,), tl.float32)
    mean_gap = tl.zeros((LANES,), tl.float32)
    excess = tl.zeros((LANES,), tl.float32)
    taught = tl.zeros((LANES,), tl.float32)
    block = tl.arange(0, LANES)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    for start in range(0, length, LANES * VECTOR):
        columns = start + block
        shifted_a = _load(tile + a * length, columns, length) - max_a
        if VIEWS == 2:
            shifted_b = _load(tile + b * length, columns, length) - max_b
            p, gap = tl.exp(shifted_a) * scale_a, _gap(shifted_a, shifted_b)
            difference = p - tl.exp(shifted_b) * scale_b
            kl += tl.sum(difference * gap, 1)
            mean_gap += tl.sum(p * gap, 1)
            excess += tl.sum(difference, 1)
        if TEACHERS > 0:
            theirs = (_load(row_t, columns, length) - max_t) * cooling
            t = tl.exp(theirs) * scale_t
            if TEACHERS > 1:
                t = _ensemble(t, row_t, maxima, sums, columns, length, height, cooling, TEACHERS)
                theirs = tl.log(tl.where(t == 0, 1.0, t))
            gaps = _gap(theirs, shifted_a * cooling)
            if SCORED == 2:
                gaps += _gap(theirs, shifted_b * cooling)
            # A class to which the teachers give no probability adds nothing.
            taught += tl.sum(t * tl.where(t == 0, 0.0, gaps), 1)
    if VIEWS == 2:
        row_gap, rounding = tl.sum(mean_gap, 0), tl.sum(excess, 0)
        finite_gap = tl.where(row_gap == float("inf"), 0.0, row_gap)
        tl.store(kls + a, tl.sum(kl, 0) - rounding * finite_gap)
        tl.store(mean_gaps + a, row_gap + rounding)
    if TEACHERS > 0:
        normalizer = sum_t if TEACHERS == 1 else 1.0
        teacher_kl = tl.sum(taught, 0) + tl.log(tl.load(soft_sum_exps + a) / normalizer)
        if SCORED == 2:
            teacher_kl += tl.log(tl.load(soft_sum_exps + b) / normalizer)
        tl.store(teacher_kls + a, teacher_kl)


@_kernel
def write_gradient(
    tile: tl.tensor,
    vectors: tl.tensor,
    height: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    soft_sum_exps: tl.tensor,
    cooling: tl.tensor,
    kls: tl.tensor,
    mean_gaps: tl.tensor,
    upstreams: tl.tensor,
    upstream_stride: tl.tensor,
    classes: tl.tensor,
    first_class: tl.tensor,
    on: tl.tensor,
    off: tl.tensor,
    z_loss: tl.tensor,
    target_weight: tl.tensor,
    kl_weight: tl.tensor,
    pull_weight: tl.tensor,
    offsets: tl.tensor,
    OFFSET: tl.constexpr,
    VIEWS: tl.constexpr,
    SCORED: tl.constexpr,
    TEACHERS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Overwrite a position's views with their gradients. With OFFSET, add one to the first's."""
    a, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    b, teacher = a + height, a + VIEWS * height
    upstream, target_class = tl.load(upstreams + a * upstream_stride), tl.load(classes + a)
    target = (target_class - first_class).to(tl.int32)
    hard_a = tl.where((target_class >= 0) & (SCORED > 0), target_weight, 0.0)
    max_a, sum_a = tl.load(max_logits + a), tl.load(sum_exps + a)
    scale_a, factor_a = 1 / sum_a, hard_a * _softmax_factor(max_a, sum_a, z_loss)
    if VIEWS == 2:
        hard_b = hard_a if SCORED == 2 else 0.0
        max_b, sum_b = tl.load(max_logits + b), tl.load(sum_exps + b)
        scale_b, factor_b = 1 / sum_b, hard_b * _softmax_factor(max_b, sum_b, z_loss)
        mean_gap = tl.load(mean_gaps + a)
        factor_a -= kl_weight * mean_gap
        factor_b += kl_weight * (mean_gap - tl.load(kls + a))
    if TEACHERS > 0:
        row_t, maxima, sums = tile + teacher * length, max_logits + teacher, soft_sum_exps + teacher
        max_t, scale_t = tl.load(maxima), 1 / tl.load(sums)
        pull, soft_a = tl.where(target_class >= 0, pull_weight, 0.0), 1 / tl.load(soft_sum_exps + a)
        if SCORED == 2:
            soft_b = 1 / tl.load(soft_sum_exps + b)
    if OFFSET:
        offset = tl.load(offsets + a)
    for start in range(0, length, LANES * VECTOR):
        columns = start + tl.arange(0, LANES * VECTOR)
        wanted = tl.where(columns == target, on, off)
        shifted_a = _load(tile + a * length, columns, length) - max_a
        p = tl.exp(shifted_a) * scale_a
        if VIEWS == 2:
            shifted_b = _load(tile + b * length, columns, length) - max_b
            q = tl.exp(shifted_b) * scale_b
            gap, excess = kl_weight * _gap(shifted_a, shifted_b), kl_weight * (p - q)
            gradient_a = p * (factor_a + gap) + excess - hard_a * wanted
            gradient_b = q * (factor_b - gap) - excess - hard_b * wanted
        else:
            gradient_a = p * factor_a - hard_a * wanted
        if TEACHERS > 0:
            t = tl.exp((_load(row_t, columns, length) - max_t) * cooling) * scale_t
            if TEACHERS > 1:
                t = _ensemble(t, row_t, maxima, sums, columns, length, height, cooling, TEACHERS)
            gradient_a += pull * (tl.exp(shifted_a * cooling) * soft_a - t)
            if SCORED == 2:
                gradient_b += pull * (tl.exp(shifted_b * cooling) * soft_b - t)
        gradient_a *= upstream
        if OFFSET:
            gradient_a += offset
        _store(tile + a * length, columns, length, gradient_a)
        if VIEWS == 2:
            _store(tile + b * length, columns, length, gradient_b * upstream)
