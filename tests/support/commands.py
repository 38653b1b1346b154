"""fairseq's real commands, called through their entry points."""

import importlib
import os
import shlex
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.support.processes import assert_success, launch, skip_if_fast

ROOT = Path(__file__).parents[2]
USER_DIR = ROOT / "fairseq_ext"
# fairseq's main branch has the release's version number.
ON_MAIN = (Path(find_spec("fairseq").origin).parent / "tasks/span_masked_lm.py").exists()
# For the marker `sampled`: only `make test-all` runs such a test.
NO_CASE = "^$"
main_only = pytest.mark.skipif(not ON_MAIN, reason="only the main branch has this fault")
resumes_exactly = pytest.mark.xfail(ON_MAIN, reason="it batches anew when it resumes after epoch 1")

DECODER = (
    "--decoder-layers 1 --decoder-embed-dim 16 --decoder-ffn-embed-dim 32 "
    "--decoder-attention-heads 2 --dropout 0"
)
ENCODER = (
    "--encoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 32 "
    "--encoder-attention-heads 2"
)
TRANSFORMER = f"--arch transformer {ENCODER} {DECODER}"
# Adam would blow rounding errors up to full-size steps wherever a gradient is exactly zero.
TRAINING = (
    "--cpu --optimizer nag --lr 0.05 --batch-size 8 --num-workers 0 "
    "--required-batch-size-multiple 1 --log-format json --log-interval 1 --no-epoch-checkpoints "
    "--distributed-backend gloo"
)
TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python"


def forget_fairseq():
    """Undo this process's imports of fairseq, so that the start-up hook acts on new ones."""
    from omegaconf import OmegaConf

    OmegaConf.clear_resolvers()
    for name in [name for name in sys.modules if name.lstrip("_").startswith(("fairseq", "hydra"))]:
        del sys.modules[name]
    sys.meta_path[:] = [
        finder for finder in sys.meta_path if not hasattr(finder, "is_fairseq_ext_watcher")
    ]
    importlib.import_module("_fairseq_ext_hook")


def _entry_point(command, words, kill_at, prelude):
    if "FAIRSEQ_EXT_NO_REPAIRS" in os.environ:
        forget_fairseq()
    from fairseq.trainer import Trainer

    for action in prelude:
        action()
    trainers, train_step = [], Trainer.train_step

    def observed(trainer, *args, **kwargs):
        trainers[:] = [trainer]
        if trainer.get_num_updates() == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return train_step(trainer, *args, **kwargs)

    Trainer.train_step = observed
    sys.argv = [f"fairseq-{command}", *words]
    importlib.import_module(f"fairseq_cli.{command.replace('-', '_')}").cli_main()
    return trainers[0].get_model().state_dict() if trainers else None


class Run:
    def __init__(self, outcomes):
        self.outcomes = outcomes
        self.log = outcomes[0].output
        self.weights = outcomes[0].value

    def records(self, tag="train_inner"):
        from examples.commands import read_records

        return read_records(self.log, tag)

    def column(self, key, tag="train_inner"):
        return [record.get(key) for record in self.records(tag)]


def run(command, options, *, ranks=1, check=True, kill_at=None, prelude=(), **how):
    """Each function of `prelude` is called first, in every process."""
    words = shlex.split(options)
    # A prelude or a variable may have to act before we are imported.
    how["with_us"] = str(USER_DIR) in words and not prelude and not how.get("env")
    outcomes = launch(_entry_point, command, words, kill_at, prelude, ranks=ranks, **how)
    if check:
        assert_success(outcomes)
    return Run(outcomes)


def train(data, save_dir, options, *, model=TRANSFORMER, user_dir=USER_DIR, cpu=True, **how):
    plugin = f"--user-dir {user_dir}" if user_dir else ""
    flags = TRAINING if cpu else TRAINING.removeprefix("--cpu")
    return run("train", f"{data} {plugin} --save-dir {save_dir} {flags} {model} {options}", **how)


def execute(command, *, env=None, input=None, cwd=None, check=True):
    """Start a program of this environment afresh, as a user's shell would."""
    skip_if_fast()
    program, *words = shlex.split(command)
    programs = Path(sys.executable).parent
    environment = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}", **(env or {})}
    result = subprocess.run(
        [programs / program, *words],
        env=environment,
        input=input,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=400,
    )
    assert not (check and result.returncode), result.stdout[-4000:]
    return result


def assert_same_weights(first, second, tolerance=2e-5):
    # fairseq leaves the buffer `_float_tensor` uninitialised.
    first, second = (
        {name: value for name, value in weights.items() if "_float_tensor" not in name}
        for weights in (first, second)
    )
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def assert_ranks_agree(run):
    for outcome in run.outcomes[1:]:
        assert_same_weights(outcome.value, run.weights, tolerance=0)
