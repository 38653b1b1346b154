"""What no installer checks. `make check-installs` runs the commands themselves."""

import importlib
import re
import sys

import pytest
import torch

from tests.support.commands import ROOT, train
from tests.support.processes import launch

LINE = "fairseq-ext needs torch 2.4 or later, and this is torch 2.1.2"


def age_torch():
    assert "fairseq_ext" not in sys.modules
    torch.__version__ = "2.1.2"


def import_and_ask_the_doctor():
    age_torch()
    with pytest.raises(ImportError, match=f"^{LINE}$"):
        importlib.import_module("fairseq_ext.functional")
    return importlib.import_module("fairseq_ext.cli").main(["doctor"])


def test_an_old_torch_is_the_doctors_only_problem():
    (outcome,) = launch(import_and_ask_the_doctor)
    assert outcome.value == 1, outcome.output
    assert re.findall("PROBLEM +(.*)", outcome.output) == [f"torch: {LINE}"]


def test_an_old_torch_stops_only_our_criterions(data, tmp_path):
    how = {"prelude": [age_torch], "check": False}
    flags = "--max-update 1 --no-save"
    assert train(data, tmp_path, flags, **how).records()
    failed = train(data, tmp_path, f"{flags} --criterion fused_cross_entropy", user_dir=None, **how)
    assert failed.log.strip().endswith(f"ImportError: {LINE}")


def test_the_manual_and_the_makefile_give_the_command_that_the_error_gives():
    from fairseq_ext.compat.requirements import FAIRSEQ_COMMAND

    assert f"pip install . && {FAIRSEQ_COMMAND}" in (ROOT / "docs/install.md").read_text()
    assert FAIRSEQ_COMMAND.removeprefix("pip install") in (ROOT / "Makefile").read_text()
