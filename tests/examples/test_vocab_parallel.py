import re
import runpy
import sys

import pytest

from tests.support.processes import assert_success, launch


def run_example(flags):
    sys.argv = ["train.py", *flags.split()]
    runpy.run_module("examples.vocab_parallel.train", run_name="__main__")


def losses(ranks, flags):
    outcomes = launch(run_example, flags, ranks=ranks)
    assert_success(outcomes)
    return {
        int(s): float(x) for s, x in re.findall(r"step (\d+) \| loss (\S+)", outcomes[0].output)
    }


def test_it_resumes_on_another_mesh_as_if_unbroken(tmp_path):
    unbroken = losses(2, f"--save-dir {tmp_path}/unbroken --steps 12 --batch-ranks 2")
    first = losses(3, f"--save-dir {tmp_path} --steps 4")
    resumed = losses(4, f"--save-dir {tmp_path} --steps 12 --batch-ranks 2")
    assert resumed == pytest.approx(unbroken, abs=2e-3)
    assert resumed[12] < first[4]
