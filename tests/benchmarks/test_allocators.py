import resource

import pytest

from benchmarks.allocators import both_ways
from benchmarks.harness import measure
from tests.support.commands import NO_CASE

SIZE = 2**26


def page_faults_of_a_second_step():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        measure(lambda: b"x" * SIZE)
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


@pytest.mark.sampled(NO_CASE)
def test_only_the_default_allocator_faults_its_pages_in_again(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_MAX_", "0")
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "17179869184")
    default, kept = both_ways(page_faults_of_a_second_step)
    assert kept < SIZE / 2**21 <= default
