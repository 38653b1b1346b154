"""Triton kernels. A program takes one row of a contiguous tile, and works in fp32.

A row is `vectors` runs of 16 bytes, each of `VECTOR` logits; those past the last class are -inf.
Counting in runs is what shows the compiler that every load is aligned, whatever the vocabulary.
A tile holds VIEWS views, of which SCORED are scored, and then TEACHERS teachers. SOFT says that the
temperature is not 1, and `rate` is log₂ e over it. Names in capitals are known at compile time, so
a term that is off costs nothing. The formulas and the statistics are those of each objective's
`process`. `tests/benchmarks/test_counts.py` counts the instructions of each loop.
"""

import triton
import triton.language as tl

from .arithmetic import BITS, NATS, gap, kernel, load, log2, store

# As in `divergences.py` of the engine.
_LOWEST_LOG_PROB = tl.constexpr(-1e4 * BITS.value)
_TINY = tl.constexpr(2.0**-126)
# Its exponential is 0, and it does not overflow on the way to base 2.
_FAR_BELOW = tl.constexpr(-1e30)


@kernel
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
    rate: tl.tensor,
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
    # The classes of a last, short run are added up apart, so that the loop tests whole runs.
    whole = width // VECTOR * VECTOR
    # Finite, so that a lane which has met only -inf has a sum of 0, not NaN.
    lane_max = tl.full((LANES,), -3.4028234e38, tl.float32)
    lane_run = tl.zeros((LANES,), tl.int32)
    lane_sum_exp = tl.zeros((LANES,), tl.float32)
    lane_soft = tl.zeros((LANES,), tl.float32)
    lane_sum = tl.zeros((LANES,), tl.float32)
    for start in range(0, length, LANES * VECTOR):
        runs = start + lanes
        logits = load(row, runs[:, None] + within[None, :], length)
        raised = tl.maximum(lane_max, tl.max(logits, 1))
        lane_run = tl.where(raised > lane_max, runs, lane_run)
        fall, shifted = tl.maximum(lane_max - raised, _FAR_BELOW), logits - raised[:, None]
        lane_sum_exp = tl.fma(
            lane_sum_exp, tl.exp2(fall * BITS), tl.sum(tl.exp2(shifted * BITS), 1)
        )
        if SOFT:
            lane_soft = tl.fma(lane_soft, tl.exp2(fall * rate), tl.sum(tl.exp2(shifted * rate), 1))
        lane_sum += tl.where(runs < whole, tl.sum(logits - pivot, 1), 0.0)
        lane_max = raised
    max_logit = tl.max(lane_max, 0)
    run = tl.min(tl.where(lane_max == max_logit, lane_run, length), 0)
    candidates = load(row, tl.multiple_of(run, VECTOR) + within, length)
    argmax = run + tl.min(tl.where(candidates == max_logit, within, VECTOR), 0)
    target_logit = tl.load(row + tl.load(target_columns + index % height))
    tl.store(max_logits + index, max_logit)
    tl.store(argmaxes + index, argmax.to(tl.int64))
    below = tl.maximum(lane_max - max_logit, _FAR_BELOW)
    tl.store(sum_exps + index, tl.sum(lane_sum_exp * tl.exp2(below * BITS), 0))
    if SOFT:
        tl.store(soft_sum_exps + index, tl.sum(lane_soft * tl.exp2(below * rate), 0))
    tl.store(target_logits + index, target_logit.to(tl.float32))
    last = tl.where(whole + within < width, load(row, whole + within, length) - pivot, 0.0)
    shift = tl.where(max_logit > -3.4e38, pivot - max_logit, 0.0)
    tl.store(shifted_sums + index, tl.sum(lane_sum, 0) + tl.sum(last, 0) + shift * width)


@triton.jit
def _teachers(
    row: tl.tensor,
    max_t: tl.tensor,
    sum_t: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    height: tl.tensor,
    rate: tl.tensor,
    TEACHERS: tl.constexpr,
) -> tl.tensor:
    """log₂ of the teachers' mean probability times the first one's sum, whose row is `row`."""
    total = (load(row, columns, length) - max_t) * rate
    for number in tl.static_range(1, TEACHERS):
        step = number * height.to(tl.int64)
        shifted = load(row + step * length, columns, length) - tl.load(maxima + step)
        other = tl.fma(shifted, rate, log2(sum_t) - log2(tl.load(sums + step)))
        # In logarithms, since the reverse KL reads those of probabilities that underflow.
        total = tl.maximum(total, other) + log2(1 + tl.exp2(-tl.abs(gap(total, other))))
    if TEACHERS > 1:
        total -= tl.log2(tl.full((), TEACHERS, tl.float32))
    return total


@triton.jit
def _floored(log_probs: tl.tensor) -> tl.tensor:
    return tl.maximum(log_probs, _LOWEST_LOG_PROB, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _log_ratio(
    shifted: tl.tensor,
    p: tl.tensor,
    log_sum: tl.tensor,
    log_t: tl.tensor,
    t: tl.tensor,
    rate: tl.tensor,
    DIVERGENCE: tl.constexpr,
    SOFT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A view's soft probabilities s, log₂(s / r) and log₂ r; r is t, or for JSD (s + t) / 2."""
    log_s = _floored(tl.fma(shifted, rate, -log_sum))
    s = tl.exp2(log_s) if SOFT else p
    log_r = log2(tl.fma(s, 0.5, tl.fma(t, 0.5, _TINY))) if DIVERGENCE == "jsd" else log_t
    return s, log_s - log_r, log_r


@kernel
def measure_divergences(
    tile: tl.tensor,
    vectors: tl.tensor,
    height: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    soft_sum_exps: tl.tensor,
    rate: tl.tensor,
    kls: tl.tensor,
    mean_gaps: tl.tensor,
    mean_ratios: tl.tensor,
    teacher_kls: tl.tensor,
    VIEWS: tl.constexpr,
    SCORED: tl.constexpr,
    TEACHERS: tl.constexpr,
    DIVERGENCE: tl.constexpr,
    SOFT: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """One more read of a position's rows, now that their normalisers are known."""
    a, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    b, teacher = a + height, a + VIEWS * height
    # A sum is 0 in a shard whose logits are all -inf, and at least 1 otherwise.
    max_a, norm_a = tl.load(max_logits + a), tl.log2(tl.maximum(tl.load(sum_exps + a), 1.0))
    if VIEWS == 2:
        max_b, norm_b = tl.load(max_logits + b), tl.log2(tl.maximum(tl.load(sum_exps + b), 1.0))
    if TEACHERS > 0:
        row_t, maxima, sums = tile + teacher * length, max_logits + teacher, soft_sum_exps + teacher
        max_t, sum_t, sum_a = tl.load(maxima), tl.load(sums), tl.load(soft_sum_exps + a)
        log_sum_t, log_sum_a = tl.log2(sum_t), tl.log2(sum_a)
        if SCORED == 2:
            sum_b = tl.load(soft_sum_exps + b)
            log_sum_b = tl.log2(sum_b)
    kl = tl.zeros((LANES,), tl.float32)
    mean_gap = tl.zeros((LANES,), tl.float32)
    excess = tl.zeros((LANES,), tl.float32)
    taught = tl.zeros((LANES,), tl.float32)
    mean_ratio_a = tl.zeros((LANES,), tl.float32)
    mean_ratio_b = tl.zeros((LANES,), tl.float32)
    block = tl.arange(0, LANES)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    for start in range(0, length, LANES * VECTOR):
        columns = start + block
        shifted_a = load(tile + a * length, columns, length) - max_a
        # Normalised in the exponent, so that no product is fused into p - q.
        p = tl.exp2(tl.fma(shifted_a, BITS, -norm_a))
        if VIEWS == 2:
            shifted_b = load(tile + b * length, columns, length) - max_b
            q, d = tl.exp2(tl.fma(shifted_b, BITS, -norm_b)), gap(shifted_a, shifted_b)
            kl += tl.sum((p - q) * d, 1)
            mean_gap += tl.sum(p * d, 1)
            excess += tl.sum(p - q, 1)
        if TEACHERS > 0:
            theirs = _teachers(
                row_t, max_t, sum_t, maxima, sums, columns, length, height, rate, TEACHERS
            )
            if DIVERGENCE == "forward":
                t, gaps = tl.exp2(theirs), gap(theirs, shifted_a * rate)
                if SCORED == 2:
                    gaps += gap(theirs, shifted_b * rate)
                # A class to which the teachers give no probability adds nothing.
                taught += tl.sum(t * tl.where(t == 0, 0.0, gaps), 1)
            else:
                log_t = _floored(theirs - log_sum_t)
                t = tl.exp2(log_t)
                s, ratio, log_r = _log_ratio(
                    shifted_a, p, log_sum_a, log_t, t, rate, DIVERGENCE, SOFT
                )
                mean_ratio_a += tl.sum(s * ratio, 1)
                gaps = log_t - log_r
                if SCORED == 2:
                    s, ratio, log_r = _log_ratio(
                        shifted_b, q, log_sum_b, log_t, t, rate, DIVERGENCE, SOFT
                    )
                    mean_ratio_b += tl.sum(s * ratio, 1)
                    gaps += log_t - log_r
                if DIVERGENCE == "jsd":
                    taught += tl.sum(t * gaps, 1)
    if VIEWS == 2:
        row_gap, rounding = tl.sum(mean_gap, 0), tl.sum(excess, 0)
        finite_gap = tl.where(row_gap == float("inf"), 0.0, row_gap)
        tl.store(kls + a, tl.sum(kl, 0) - rounding * finite_gap)
        tl.store(mean_gaps + a, row_gap + rounding)
    if TEACHERS > 0:
        teacher_kl = tl.sum(taught, 0) * NATS
        if DIVERGENCE == "forward":
            teacher_kl = teacher_kl / sum_t + tl.log(sum_a / sum_t)
            if SCORED == 2:
                teacher_kl += tl.log(sum_b / sum_t)
        else:
            mean_ratio = tl.sum(mean_ratio_a, 0) * NATS
            tl.store(mean_ratios + a, mean_ratio)
            teacher_kl += mean_ratio
            if SCORED == 2:
                mean_ratio = tl.sum(mean_ratio_b, 0) * NATS
                tl.store(mean_ratios + b, mean_ratio)
                teacher_kl += mean_ratio
        tl.store(teacher_kls + a, teacher_kl / 2 if DIVERGENCE == "jsd" else teacher_kl)


@triton.jit
def _softmax_factor(max_logit: tl.tensor, sum_exp: tl.tensor, z_loss: tl.tensor) -> tl.tensor:
    return 1 + 2 * z_loss * (max_logit + tl.log(sum_exp))


@triton.jit
def _pull(
    shifted: tl.tensor,
    p: tl.tensor,
    soft_sum: tl.tensor,
    mean_ratio: tl.tensor,
    theirs: tl.tensor,
    sum_t: tl.tensor,
    rate: tl.tensor,
    DIVERGENCE: tl.constexpr,
    SOFT: tl.constexpr,
) -> tl.tensor:
    """The temperature times the gradient of a view's divergence from the teachers."""
    if DIVERGENCE == "forward":
        s = tl.exp2(shifted * rate) * (1 / soft_sum) if SOFT else p
        pull = s - tl.exp2(theirs) * (1 / sum_t)
    else:
        log_t = _floored(theirs - tl.log2(sum_t))
        s, ratio, _ = _log_ratio(
            shifted, p, tl.log2(soft_sum), log_t, tl.exp2(log_t), rate, DIVERGENCE, SOFT
        )
        share = 0.5 if DIVERGENCE == "jsd" else 1.0
        pull = s * tl.fma(ratio, NATS * share, -mean_ratio * share)
    return pull


@kernel
def write_gradient(
    tile: tl.tensor,
    vectors: tl.tensor,
    height: tl.tensor,
    max_logits: tl.tensor,
    sum_exps: tl.tensor,
    soft_sum_exps: tl.tensor,
    rate: tl.tensor,
    kls: tl.tensor,
    mean_gaps: tl.tensor,
    mean_ratios: tl.tensor,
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
    DIVERGENCE: tl.constexpr,
    SOFT: tl.constexpr,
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
        max_t, sum_t = tl.load(maxima), tl.load(sums)
        pull = tl.where(target_class >= 0, pull_weight, 0.0)
        soft_a = tl.load(soft_sum_exps + a)
        ratio_a = 0.0 if DIVERGENCE == "forward" else tl.load(mean_ratios + a)
        if SCORED == 2:
            soft_b = tl.load(soft_sum_exps + b)
            ratio_b = 0.0 if DIVERGENCE == "forward" else tl.load(mean_ratios + b)
    if OFFSET:
        offset = tl.load(offsets + a)
    block = tl.arange(0, LANES * VECTOR)
    for start in range(0, length, LANES * VECTOR):
        columns, is_target = start + block, block == target - start
        wanted_a = tl.where(is_target, hard_a * on, hard_a * off)
        shifted_a = load(tile + a * length, columns, length) - max_a
        p = tl.exp2(shifted_a * BITS) * scale_a
        if VIEWS == 2:
            shifted_b = load(tile + b * length, columns, length) - max_b
            q = tl.exp2(shifted_b * BITS) * scale_b
            d, excess = kl_weight * gap(shifted_a, shifted_b), kl_weight * (p - q)
            gradient_a = p * (factor_a + d) + excess - wanted_a
            gradient_b = q * (factor_b - d) - excess
            if SCORED == 2:
                gradient_b -= wanted_a
        else:
            gradient_a = p * factor_a - wanted_a
        if TEACHERS > 0:
            theirs = _teachers(
                row_t, max_t, sum_t, maxima, sums, columns, length, height, rate, TEACHERS
            )
            pull_a = _pull(shifted_a, p, soft_a, ratio_a, theirs, sum_t, rate, DIVERGENCE, SOFT)
            gradient_a = tl.fma(pull_a, pull, gradient_a)
            if SCORED == 2:
                pull_b = _pull(shifted_b, q, soft_b, ratio_b, theirs, sum_t, rate, DIVERGENCE, SOFT)
                gradient_b = tl.fma(pull_b, pull, gradient_b)
        gradient_a *= upstream
        if OFFSET:
            gradient_a += offset
        store(tile + a * length, columns, length, gradient_a)
        if VIEWS == 2:
            store(tile + b * length, columns, length, gradient_b * upstream)


@kernel
def measure_sigmoid(
    tile: tl.tensor,
    vectors: tl.tensor,
    matches: tl.tensor,
    losses: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Σ softplus of the row, with the sign of its match turned."""
    index, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    match = tl.load(matches + index).to(tl.int32)
    block = tl.arange(0, LANES)[:, None] * VECTOR + tl.arange(0, VECTOR)[None, :]
    total = tl.zeros((LANES,), tl.float32)
    for start in range(0, length, LANES * VECTOR):
        logits = load(tile + index * length, start + block, length)
        small = tl.exp2(tl.abs(logits) * -BITS)
        # Most pairs are far apart, and 1 + small would round their loss away.
        series = tl.fma(small * small, -0.5, small)
        soft = tl.where(small < 2**-8, series, log2(1 + small) * NATS)
        hinge = tl.maximum(tl.where(block == match - start, -logits, logits), 0.0)
        total += tl.sum(hinge + soft, 1)
    tl.store(losses + index, tl.sum(total, 0))


@kernel
def write_sigmoid_gradient(
    tile: tl.tensor,
    vectors: tl.tensor,
    matches: tl.tensor,
    upstreams: tl.tensor,
    upstream_stride: tl.tensor,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    index, length = tl.program_id(0).to(tl.int64), vectors * VECTOR
    row, match = tile + index * length, tl.load(matches + index).to(tl.int32)
    upstream, block = tl.load(upstreams + index * upstream_stride), tl.arange(0, LANES * VECTOR)
    for start in range(0, length, LANES * VECTOR):
        sign = tl.where(block == match - start, -1.0, 1.0)
        signed = load(row, start + block, length) * sign
        small = tl.exp2(tl.abs(signed) * -BITS)
        sigmoid = tl.where(signed < 0, small, 1.0) / (1 + small)
        store(row, start + block, length, sigmoid * sign * upstream)
