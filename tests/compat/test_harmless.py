"""No repair breaks or changes a job that runs without it."""

import fractions
import sys
from types import ModuleType

import pytest
import torch
from fairseq import checkpoint_utils, options

from fairseq_ext import compat
from fairseq_ext.compat import checkpoints, hydra
from fairseq_ext.compat.imports import watcher
from fairseq_ext.files import InputError
from tests.support.commands import assert_same_weights, train

# Without these nothing starts here, or no checkpoint opens.
ESSENTIAL = ("hydra-plugins", "safe-checkpoints")
OPTIONAL = ",".join(repair.name for repair in compat.REPAIRS if repair.name not in ESSENTIAL)


def test_a_stock_job_gives_the_same_weights_and_log(data, tmp_path):
    runs = []
    for name, env in (("bare", {compat.SWITCH: OPTIONAL}), ("repaired", {})):
        for updates in (2, 4):
            flags = f"--max-update {updates} --dropout 0.1 --disable-validation"
            last = train(data, tmp_path / name, flags, user_dir=None, env=env)
        runs.append(last)
    assert runs[0].column("loss") == runs[1].column("loss") != []
    assert "the repair" not in runs[1].log
    used = (
        {k: v for k, v in run.weights.items() if not k.endswith(compat.models.FAST_PATH_COPIES)}
        for run in runs
    )
    assert_same_weights(*used, tolerance=0)


@pytest.fixture
def with_own_class(teacher, tmp_path):
    state = checkpoints.safe_load(teacher)
    torch.save({**state, "share": fractions.Fraction(1, 3)}, tmp_path / "own.pt")
    return tmp_path / "own.pt"


def test_the_users_own_choice_to_unpickle_stands(with_own_class, monkeypatch):
    from fairseq_ext.adapters.model import read_checkpoint

    assert "share" in checkpoint_utils.torch.load(with_own_class, weights_only=False)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert "share" in checkpoint_utils.load_checkpoint_to_cpu(str(with_own_class))
    with pytest.raises(InputError, match="it needs fractions"):
        read_checkpoint(with_own_class)


def test_a_flag_of_the_users_named_local_rank(data):
    parser = options.get_training_parser()
    parser.add_argument("--local-rank", dest="mine")
    args = options.parse_args_and_arch(parser, f"{data} --arch lstm --local-rank 3".split())
    assert (args.mine, args.device_id) == ("3", 0)


def test_a_hydra_that_finds_its_plug_ins_by_spec_is_left_alone(monkeypatch):
    import pkgutil

    monkeypatch.setattr(sys, "version_info", (3, 12))
    assert not hydra.load_plugins_by_import(pkgutil)


def test_a_repair_that_does_not_fit_a_fork_lets_it_import(monkeypatch):
    monkeypatch.setattr(watcher(), "misfits", {})
    for repair in compat.REPAIRS:
        if repair.name not in ("score-sacrebleu", "hydra-legacy-models", "safe-checkpoints"):
            compat._apply(repair, ModuleType("fork"))
    assert "mbart-task" in watcher().misfits
