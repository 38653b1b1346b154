"""The model of whole updates is deterministic, so its targets are held here."""

import itertools
import random

import pytest
import torch

from benchmarks import host
from benchmarks.counter import count, launches_over
from benchmarks.recipes import RECIPES
from benchmarks.update_model import cost_of, on_meta
from benchmarks.updates import Updates
from tests.support.commands import NO_CASE
from tests.support.references import INTERPRETED

with_kernels = pytest.mark.skipif(not INTERPRETED, reason="needs Triton's interpreter")


def test_memory_that_is_given_back_and_taken_again_is_counted():
    def step():
        buffer = torch.empty(1000, device="meta")
        buffer.untyped_storage().resize_(0)
        other = torch.empty(1500, device="meta")
        buffer.untyped_storage().resize_(400)
        other.zero_()

    assert count(lambda: step).peak_bytes == 6400


def launches_block_by_block(sizes, most_tensors):
    launches = [[]]
    for tensor, size in enumerate(sizes):
        for _ in range(0, size, 65536):
            if len(launches[-1]) == 320 or len({*launches[-1], tensor}) > most_tensors:
                launches.append([])
            launches[-1].append(tensor)
    return sum(map(bool, launches))


def test_lists_are_split_as_cuda_splits_them():
    draw = random.Random(0)
    choices = [0, 1, 65536, 65537, 65536 * 319, 65536 * 320, 65536 * 700]
    for (lists, most), length in itertools.product(
        {1: 110, 2: 64, 4: 36}.items(), range(0, 400, 9)
    ):
        sizes = draw.choices(choices, [5, 200, 20, 20, 1, 1, 1], k=length)
        assert launches_over(sizes, lists) == launches_block_by_block(sizes, most)


@pytest.mark.parametrize(("scaled", "each"), [(True, 32), (False, 28)])
def test_adams_kernel_is_charged_the_gradient_that_it_writes(scaled, each):
    def make_step():
        lists = [[torch.empty(1000, device="meta") for _ in range(37)] for _ in range(4)]
        one = torch.ones((), device="meta")
        how = dict.fromkeys(("lr", "beta1", "beta2", "weight_decay", "eps"), 0.5)
        how |= {"amsgrad": False, "maximize": False, "grad_scale": one if scaled else None}
        return lambda: torch._fused_adamw_(*lists, [], [one] * 37, **how)

    cost = count(make_step)
    assert (cost.launches, cost.bytes) == (2, each * 37_000)


@with_kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stock_ms", "speed", "memory"),
    [
        ("GPT", 21.1, 1.55, 0.65),
        ("RoBERTa base", 32.3, 1.7, 0.70),
        ("WMT big", 29.9, 1.5, 0.66),
        ("NLLB-600M, 1,024 tokens", 54.9, 1.8, 0.65),
    ],
)
@pytest.mark.sampled("GPT")
def test_a_whole_update(name, stock_ms, speed, memory):
    stock, ours = cost_of(RECIPES[name], False, "adam"), cost_of(RECIPES[name], True, "fused_adam")
    assert 1000 * stock.seconds == pytest.approx(stock_ms, rel=0.02)
    assert stock.seconds / ours.seconds >= speed
    assert ours.peak_bytes / stock.peak_bytes <= memory
    assert ours.parameters == stock.parameters
    assert ours.optimizer_bytes <= 48 * ours.parameters
    assert 6 * ours.optimizer_launches <= stock.optimizer_launches


@pytest.mark.slow
@pytest.mark.sampled(NO_CASE)
def test_each_further_batch_costs_what_the_second_does():
    recipe = RECIPES["GPT"].shallow()
    cost = cost_of(recipe, False, "adam")
    with on_meta(recipe.flags(False, "adam")) as (updates, counter):
        counter.restart(keep_memory=True)
        updates(8)
    assert counter.cost.modelled_seconds == pytest.approx(cost.seconds_at(8), rel=1e-3)
    assert counter.cost.peak_bytes == pytest.approx(cost.peak_at(8), rel=1e-4)
    # The copies in and out, zeroing, the norm, unscaling, seven passes of Adam, and weight decay.
    assert cost.optimizer_bytes / cost.parameters == pytest.approx(116, rel=1e-3)


@pytest.mark.slow
@pytest.mark.sampled(NO_CASE)
def test_the_hosts_benchmark_takes_the_kernels_path(monkeypatch):
    stub, names = host._launch, []
    monkeypatch.setattr(host, "_launch", lambda name, *x, **y: (names.append(name), stub(name, *x)))
    with host.stubbed_launches():
        Updates(RECIPES["R3F on WMT big"].tiny().shallow().flags(True, "fused_adam"), "--cpu")()
    assert names == ["measure_softmax", "measure_divergences", "write_gradient"]
