"""Triton kernels. A program takes one row of a contiguous tile, and works in fp32.

The formulas and the statistics are those of `_softmax` and `_two_view`.
"""

import triton
import triton.language as tl


@triton.jit
def _probabilities(
    row: tl.tensor, columns: tl.tensor, inside: tl.tensor, peak: tl.tensor, total: tl.tensor
) -> tuple:
    shifted = tl.load(row + columns, mask=inside, other=float("-inf")).to(tl.float32) - peak
    return shifted, tl.exp(shifted) / tl.maximum(total, 1.0)


@triton.jit
def _gap(shifted_a: tl.tensor, shifted_b: tl.tensor) -> tl.tensor:
    # Equal also where both are -inf, whose difference would be NaN.
    equal = shifted_a == shifted_b
    return tl.where(equal, 0.0, shifted_a) - tl.where(equal, 0.0, shifted_b)


@triton.jit
def measure_softmax(
    tile: tl.tensor,
    width: tl.tensor,
    peaks: tl.tensor,
    bests: tl.tensor,
    totals: tl.tensor,
    spreads: tl.tensor,
    SMOOTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One read of the row: the sums so far are rescaled whenever the peak rises."""
    index = tl.program_id(0).to(tl.int64)
    row = tile + index * width
    peak = tl.full((), -3.4028234e38, tl.float32)
    best = tl.full((), 0, tl.int32)
    total = tl.full((), 0.0, tl.float32)
    spread = tl.full((), 0.0, tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        logits = tl.load(row + columns, mask=inside, other=float("-inf")).to(tl.float32)
        highest = tl.max(logits, 0)
        best = tl.where(
            highest > peak, tl.min(tl.where(logits == highest, columns, width), 0), best
        )
        raised = tl.maximum(peak, highest)
        shifted = logits - raised
        total = total * tl.exp(peak - raised) + tl.sum(tl.exp(shifted), 0)
        if SMOOTH:
            spread += start * (peak - raised) + tl.sum(tl.where(inside, shifted, 0.0), 0)
        peak = raised
    tl.store(peaks + index, peak)
    tl.store(bests + index, best.to(tl.int64))
    tl.store(totals + index, total)
    tl.store(spreads + index, spread)


@triton.jit
def measure_divergence(
    tile: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    kls: tl.tensor,
    mean_gaps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    a = tl.program_id(0).to(tl.int64)
    b = a + height
    peak_a, peak_b = tl.load(peaks + a), tl.load(peaks + b)
    total_a, total_b = tl.load(totals + a), tl.load(totals + b)
    kl = tl.zeros((BLOCK,), tl.float32)
    mean_gap = tl.zeros((BLOCK,), tl.float32)
    excess = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        shifted_a, p = _probabilities(tile + a * width, columns, columns < width, peak_a, total_a)
        shifted_b, q = _probabilities(tile + b * width, columns, columns < width, peak_b, total_b)
        gap = _gap(shifted_a, shifted_b)
        kl += (p - q) * gap
        mean_gap += p * gap
        excess += p - q
    tl.store(kls + a, tl.sum(kl, 0) - tl.sum(excess, 0) * tl.sum(mean_gap, 0))
    tl.store(mean_gaps + a, tl.sum(mean_gap, 0))


@triton.jit
def write_gradient(
    tile: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    peaks: tl.tensor,
    totals: tl.tensor,
    levels: tl.tensor,
    kl_upstreams: tl.tensor,
    scored_upstreams: tl.tensor,
    target_columns: tl.tensor,
    on: tl.tensor,
    off: tl.tensor,
    VIEWS: tl.constexpr,
    SCORED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Overwrite the logits. `levels` are the factors of each view's own probabilities."""
    a = tl.program_id(0).to(tl.int64)
    b = a + height * (VIEWS - 1)
    peak_a, peak_b = tl.load(peaks + a), tl.load(peaks + b)
    total_a, total_b = tl.load(totals + a), tl.load(totals + b)
    level_a, level_b = tl.load(levels + a), tl.load(levels + b)
    kl_upstream, scored_upstream = tl.load(kl_upstreams + a), tl.load(scored_upstreams + a)
    target = tl.load(target_columns + a)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        wanted = scored_upstream * tl.where(columns == target, on, off)
        shifted_a, p = _probabilities(tile + a * width, columns, inside, peak_a, total_a)
        gradient_a = p * level_a
        if SCORED > 0:
            gradient_a -= wanted
        if VIEWS == 2:
            shifted_b, q = _probabilities(tile + b * width, columns, inside, peak_b, total_b)
            gap = _gap(shifted_a, shifted_b)
            gradient_a += kl_upstream * (p * gap + (p - q))
            gradient_b = q * level_b - kl_upstream * (q * gap + (p - q))
            if SCORED > 1:
                gradient_b -= wanted
            tl.store(tile + b * width + columns, gradient_b.to(tile.dtype.element_ty), mask=inside)
        tl.store(tile + a * width + columns, gradient_a.to(tile.dtype.element_ty), mask=inside)
