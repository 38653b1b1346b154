import subprocess
import sys
from functools import partial

from benchmarks.usage import peak_megabytes_of


def test_a_programs_peak_is_its_own_whatever_ran_before():
    _left_by_an_earlier_benchmark = b"x" * 2**28
    for megabytes in (128, 64):
        program = [sys.executable, "-S", "-c", f"print(len(b'x' * {megabytes} * 2**20))"]
        output, peak = peak_megabytes_of(partial(subprocess.check_output, program))
        assert int(output) == megabytes * 2**20
        assert megabytes < peak < megabytes + 32
