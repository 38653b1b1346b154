"""Each repair: the job works with it, and fails in the known way without it."""

import re
import sys

import hydra
import pytest
import torch

from fairseq_ext import compat
from fairseq_ext.compat.faults import CHANGING_NUMBERS, FAULTS
from tests.support.commands import (
    NO_CASE,
    ON_MAIN,
    ROOT,
    TRAINING,
    TRANSFORMER,
    USER_DIR,
    execute,
    run,
    train,
)
from tests.support.models import LANGUAGE_MODEL

STOCK = "--criterion label_smoothed_cross_entropy --max-update 3"
NUMPY = (
    "from fairseq.data.data_utils import compute_mask_indices as mask;"
    f"mask((2, 50), None, 0.3, 3, no_overlap={not ON_MAIN});"  # on main it fails with any numpy
    "import torch; from fairseq.modules import DynamicCRF; tokens = torch.ones(2, 3).long();"
    "DynamicCRF(8, 2, 4)(torch.rand(2, 3, 8), tokens, tokens.bool())"
)
DDP = f"train {{data}} {TRAINING} {TRANSFORMER} {STOCK} --no-save"
GENERATE = "generate {data} --path {checkpoint} --cpu"
MODEL = (
    "{_name: transformer, encoder_layers: 1, decoder_layers: 1, "
    "encoder_embed_dim: 16, decoder_embed_dim: 16}"
)
# The command, its number of ranks, and how it fails.
WITHOUT = {
    "dataclass-defaults": (GENERATE, 1, "mutable default"),
    "typing-io": (GENERATE, 1, "No module named 'typing.io'"),
    "hydra-plugins": (DDP, 1, "find_module"),
    "safe-checkpoints": (GENERATE, 1, "Weights only load failed"),
    "better-transformer": (GENERATE, 1, "Mask Type should be"),
    "numpy-aliases": (f"train {{data}}/lm {TRAINING} {LANGUAGE_MODEL}", 1, "no attribute 'compat'"),
    "ddp-on-cpu": (DDP, 2, "device_ids and output_device arguments only work"),
    "ddp-unused-copies": (DDP, 2, "Expected to have finished reduction"),
    "gather-on-cpu": (
        "validate {data} --path {checkpoint} --task translation --cpu --batch-size 8 "
        "--distributed-backend gloo",
        2,
        "torch.cuda.ByteTensor",
    ),
    "fp16-on-cpu": (f"{DDP} --fp16", 1, "CUDA"),
    "overflow-on-cpu": (f"{DDP} --fp16 --fp16-init-scale 65536", 1, "CUDA"),
    "hydra-errors": (
        "hydra-train {hydra}2 common.user_dir=/nowhere",
        1,
        "unexpected keyword argument 'etype'",
    ),
    "hydra-legacy-models": ("hydra-train {hydra}2", 1, "not supported between instances"),
}
SINCE = {"dataclass-defaults": (3, 11), "hydra-plugins": (3, 12), "typing-io": (3, 13)}
# The main branch never had these faults.
MENDED = ("better-transformer", "ddp-unused-copies", "safe-checkpoints") if ON_MAIN else ()
if not hydra.__version__.startswith("1.0."):
    MENDED += ("hydra-errors", "hydra-plugins")
NEEDED_HERE = [
    name for name in WITHOUT if sys.version_info >= SINCE.get(name, ()) and name not in MENDED
]


@pytest.fixture(scope="module")
def checkpoint(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    train(data, folder, STOCK, user_dir=None)
    return folder / "checkpoint_last.pt"


def test_the_manual_lists_the_repairs_that_change_numbers():
    page = (ROOT / "docs/compatibility.md").read_text()
    assert re.findall(r"(?m)^\| `([a-z0-9-]+)` \|", page) == list(CHANGING_NUMBERS)


def test_every_repair_names_its_fault_and_has_a_test_that_turns_it_off():
    names = {*compat.WHILE_IMPORTING, *(repair.name for repair in compat.REPAIRS)}
    assert FAULTS.keys() == names
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
    assert [name for name in names if f'"{name}"' not in tests] == []


@pytest.mark.parametrize("repair", NEEDED_HERE)
def test_fails_without_the_repair(repair, data, checkpoint, tmp_path):
    command, ranks, symptom = WITHOUT[repair]
    if symptom == "CUDA" and torch.cuda.is_available():
        pytest.skip("it fails in this way only without a GPU")
    command = command.format(data=data, checkpoint=checkpoint, hydra=hydra_options(data, tmp_path))
    failed = run(*command.split(maxsplit=1), ranks=ranks, env={compat.SWITCH: repair}, check=False)
    assert all(outcome.code for outcome in failed.outcomes)
    assert any(symptom in outcome.output for outcome in failed.outcomes)


@pytest.mark.sampled(NO_CASE)
def test_interactive(data, checkpoint):
    command = f"fairseq-interactive {data} --path {checkpoint} --cpu --max-len-b 5"
    assert execute(command, input="w1 w2 w3\nw4\n").stdout.count("\nH-") == 2


def test_numpy_aliases_stay_inside_fairseq():
    import numpy

    exec(NUMPY)
    assert not hasattr(numpy, "float")


def test_hydra_shows_the_real_error(data, tmp_path):
    log = run(
        "hydra-train", f"{hydra_options(data, tmp_path)}2 common.user_dir=/nowhere", check=False
    ).log
    assert "FileNotFoundError: /nowhere" in log and "etype" not in log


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


@pytest.mark.parametrize("model", ["scripted_with_dataclass", "scripted, script: steady"])
def test_hydra_trains_and_resumes_a_users_model(data, tmp_path, model):
    options, plugin = (
        hydra_options(data, tmp_path),
        f"common.user_dir={ROOT}/tests/support/scripted",
    )
    config = tmp_path / "tiny.yaml"
    text = config.read_text().replace(MODEL, f"{{_name: {model}}}")
    config.write_text(text.replace("label_smoothed_cross_entropy", "model"))
    run("hydra-train", f"{options}2 {plugin}")
    assert run("hydra-train", f"{options}3 {plugin}").column("num_updates") == [3]


@pytest.mark.parametrize("criterion", ["model", "weighted_model_loss", "fused_every_statistic"])
@pytest.mark.sampled("weighted|every")
def test_hydra_resolves_no_more_of_a_users_config_than_it_did(data, tmp_path, criterion):
    options, config = hydra_options(data, tmp_path), tmp_path / "tiny.yaml"
    text = config.read_text().replace(MODEL, "{_name: scripted_unresolved}")
    config.write_text(text.replace("label_smoothed_cross_entropy", criterion))
    more = f"common.user_dir={ROOT}/tests/support/scripted checkpoint.no_save=true"
    assert run("hydra-train", f"{options}1 {more}").column("num_updates") == [1]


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
    "first", ["fairseq_ext", "fairseq_ext.adapters.batches.views", "fairseq_ext.metrics"]
)
@pytest.mark.sampled("views")
def test_imported_first_and_then_named_as_user_dir(first):
    code = (
        f"import {first}, argparse, fairseq;"
        f"fairseq.utils.import_user_module(argparse.Namespace(user_dir='{USER_DIR}'));"
        "print(*fairseq.criterions.CRITERION_REGISTRY)"
    )
    assert re.search(r"\blabel_smoothed_cross_entropy_r3f\b", execute(f'python -c "{code}"').stdout)
