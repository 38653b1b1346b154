"""Each repair: the job works with it, and fails in the known way without it."""

import re
import sys

import pytest

from fairseq_ext import compat
from tests.support.commands import TRAINING, TRANSFORMER, USER_DIR, execute, run, train

STOCK = "--criterion label_smoothed_cross_entropy --max-update 3"
TWO_RANKS = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python"
NUMPY = (
    "from fairseq.data.data_utils import compute_mask_indices as mask;"
    "mask((2, 50), None, 0.3, 3, no_overlap=True);"
    "import torch; from fairseq.modules import DynamicCRF; tokens = torch.ones(2, 3).long();"
    "DynamicCRF(8, 2, 4)(torch.rand(2, 3, 8), tokens, tokens.bool())"
)
DDP = f"{TWO_RANKS} fairseq-train {{data}} {TRAINING} {TRANSFORMER} {STOCK} --no-save"
MODEL = "{_name: transformer, encoder_layers: 1, decoder_layers: 1, encoder_embed_dim: 16, decoder_embed_dim: 16}"
WITHOUT = {
    "hydra-legacy-models": ("fairseq-hydra-train {hydra}2", "not supported between instances"),
    "dataclass-defaults": ("python -c 'import fairseq'", "mutable default"),
    "safe-checkpoints": ("fairseq-generate {data} --path {checkpoint}", "Weights only load failed"),
    "better-transformer": ("fairseq-generate {data} --path {checkpoint}", "Mask Type should be"),
    "numpy-aliases": (f"python -c '{NUMPY}'", "has no attribute 'int'"),
    "ddp-on-cpu": (DDP, "device_ids and output_device arguments only work"),
    "ddp-unused-copies": (DDP, "Expected to have finished reduction"),
    "gather-on-cpu": (
        f"{TWO_RANKS} fairseq-validate {{data}} --path {{checkpoint}} --cpu --batch-size 8 "
        "--task translation --distributed-backend gloo",
        "torch.cuda.ByteTensor",
    ),
    "hydra-errors": (
        "fairseq-hydra-train dataset.batch_size=many",
        "unexpected keyword argument 'etype'",
    ),
}


@pytest.fixture(scope="module")
def checkpoint(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    train(data, folder, STOCK, user_dir=None)
    return folder / "checkpoint_last.pt"


def test_every_repair_is_covered():
    import fairseq.models.speech_to_text  # noqa: F401

    assert compat.repairs_in_force() == sorted(WITHOUT)


@pytest.mark.parametrize("repair", WITHOUT)
def test_fails_without_the_repair(repair, data, checkpoint, tmp_path):
    command, symptom = WITHOUT[repair]
    command = command.format(data=data, checkpoint=checkpoint, hydra=hydra_options(data, tmp_path))
    result = execute(command, env={compat.SWITCH: repair}, cwd=tmp_path, check=False)
    assert result.returncode and symptom in result.stdout


def test_interactive(data, checkpoint):
    command = f"fairseq-interactive {data} --path {checkpoint} --cpu --max-len-b 5"
    assert execute(command, input="w1 w2 w3\nw4\n").stdout.count("\nH-") == 2


def test_numpy_aliases_stay_inside_fairseq():
    import numpy

    exec(NUMPY)
    assert not hasattr(numpy, "float")


def test_hydra_shows_the_real_error():
    log = run("hydra-train", "dataset.batch_size=many", check=False).log
    assert "'many' could not be converted to Integer" in log and "etype" not in log


def hydra_options(data, tmp_path):
    (tmp_path / "tiny.yaml").write_text(
        f"task: {{_name: translation, data: {data}}}\nmodel: {MODEL}\n"
        "criterion: {_name: label_smoothed_cross_entropy}\n"
        "optimizer: {_name: adam}\nlr_scheduler: {_name: fixed}\n"
    )
    return (
        f"--config-dir {tmp_path} --config-name tiny common.cpu=true dataset.batch_size=8 "
        f"dataset.num_workers=0 common.log_format=json common.log_interval=1 "
        f"checkpoint.save_dir={tmp_path} optimization.lr=[0.001] optimization.max_update="
    )


def test_hydra_trains_resumes_and_generates(data, tmp_path):
    options = hydra_options(data, tmp_path)
    run("hydra-train", f"{options}2")
    assert run("hydra-train", f"{options}4").column("num_updates") == [3, 4]
    generated = run("generate", f"{data} --path {tmp_path}/checkpoint_last.pt --max-len-b 3")
    assert generated.log.count("\nH-") == 4


def test_a_process_without_fairseq_has_nothing_patched():
    code = (
        "import sys, dataclasses;"
        "print([name for name in sys.modules if 'fairseq' in name and 'editable' not in name]);"
        "print(dataclasses._process_class.__module__)"
    )
    assert execute(f'python -c "{code}"').stdout.split() == ["['_fairseq_ext_hook']", "dataclasses"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the rule came with Python 3.11")
def test_other_packages_dataclasses_are_unchanged():
    import dataclasses

    import fairseq  # noqa: F401

    assert dataclasses.make_dataclass("Mine", []).__hash__ is None
    assert dataclasses._process_class.__module__ == "dataclasses"


@pytest.mark.parametrize(
    "first", ["fairseq_ext", "fairseq_ext.adapters.views", "fairseq_ext.metrics"]
)
def test_imported_first_and_then_named_as_user_dir(first):
    code = (
        f"import {first}, argparse, fairseq;"
        f"fairseq.utils.import_user_module(argparse.Namespace(user_dir='{USER_DIR}'));"
        "print(*fairseq.criterions.CRITERION_REGISTRY)"
    )
    assert re.search(r"\blabel_smoothed_cross_entropy_r3f\b", execute(f'python -c "{code}"').stdout)
