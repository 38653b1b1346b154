"""`--optimizer fused_adam` under fairseq's commands."""

from functools import partial

import pytest
import torch
from fairseq.checkpoint_utils import load_checkpoint_to_cpu

from fairseq_ext.compat.models import drop_fast_path_copies
from tests.support import faults
from tests.support.commands import (
    NO_CASE,
    TRAINING,
    TRANSFORMER,
    assert_ranks_agree,
    assert_same_weights,
    execute,
    run,
    train,
)

# A large eps, or Adam would blow rounding errors up wherever a gradient is exactly zero.
ADAM = "--lr 0.005 --adam-eps 1e-2 --weight-decay 0.1 --clip-norm 1 --disable-validation"
FP16 = "--fp16 --fp16-init-scale 8"
FUSED = "--criterion fused_cross_entropy"


def assert_like_adam(ours, stock, tolerance):
    for weights in (ours.weights, stock.weights):
        drop_fast_path_copies(weights)
    assert_same_weights(ours.weights, stock.weights, tolerance)
    for key in ("gnorm", "lr", "loss_scale", "clip"):
        found, expected = ([x or 0 for x in one.column(key)] for one in (ours, stock))
        assert found == pytest.approx(expected, rel=0.01), key


@pytest.mark.parametrize(
    "flags",
    [
        "--store-ema --encoder-layerdrop 0.5 --lr-scheduler inverse_sqrt --warmup-updates 2",
        "--lr-scheduler cosine --warmup-updates 2 --lr-period-updates 3 --update-freq 2",
        "--lr-scheduler polynomial_decay --total-num-update 9 --memory-efficient-fp16",
        "--lr-scheduler reduce_lr_on_plateau --warmup-updates 2 --bf16",
        "--lr-scheduler tri_stage --warmup-steps 2 --decay-steps 3 --amp",
        "--lr-scheduler triangular --max-lr 0.01 --lr-period-updates 4 --quant-noise-pq 0.1",
    ],
)
@pytest.mark.sampled("ema")
def test_with_a_stock_criterion_and_no_user_dir(data, tmp_path, flags):
    flags += f" {ADAM} --max-update 5 --no-save --fp16-init-scale 8 --optimizer"
    how = {"user_dir": None, "prelude": [faults.amp_on_cpu]}
    ours, stock = (train(data, tmp_path, f"{flags} {x}", **how) for x in ("fused_adam", "adam"))
    assert_like_adam(ours, stock, 2e-2 if "bf16" in flags else 2e-3 if "fp16 " in flags else 1e-4)


def count_reduced():
    from fairseq.distributed import utils

    reduce = utils.all_reduce
    utils.all_reduce = lambda x, *y, **z: (print("reduced", x.numel()), reduce(x, *y, **z))[1]


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp", "fully_sharded"])
@pytest.mark.parametrize("precision", ["", FP16, "--amp"])
@pytest.mark.sampled("fp16.*legacy")
def test_two_ranks_with_an_overflow_and_a_skipped_batch(data, tmp_path, precision, backend):
    is_legacy = backend == "legacy_ddp"
    plan = [(1, 1, 0, "overflow")] * bool(precision) + [(0, 2, 0, "forward")] * is_legacy
    prelude = [partial(faults.misfortunes, plan), faults.amp_on_cpu, count_reduced]
    prelude += [faults.stand_in_for_cuda] * (backend == "fully_sharded")
    flags = f"{FUSED} {ADAM} {precision} --ddp-backend {backend} --max-update 4 --optimizer"
    ours, stock = (
        train(data, tmp_path / x, f"{flags} {x}", ranks=2, prelude=prelude)
        for x in ("fused_adam", "adam")
    )
    assert ("setting" in ours.log.partition("overflow detected")[2][:50]) == bool(precision)
    if backend != "fully_sharded":
        assert_ranks_agree(ours)
    assert_like_adam(ours, stock, 2e-3 if precision else 2e-5)
    if is_legacy:
        used = sum(
            x.numel() for name, x in ours.weights.items() if name.endswith(("weight", "bias"))
        )
        assert f"reduced {used}\n" in ours.log


@pytest.mark.parametrize("precision", ["", FP16, "--bf16"])
@pytest.mark.sampled("fp16")
def test_a_running_job_switches_either_way_and_resumes_exactly(data, tmp_path, precision):
    def fit(folder, name, updates):
        flags = f"{FUSED} {ADAM} {precision} --optimizer {name} --max-update {updates}"
        return train(data, tmp_path / folder, flags)

    whole = fit("whole", "fused_adam", 4)
    fit("broken", "fused_adam", 2)
    resumed = fit("broken", "fused_adam", 4)
    for weights in (whole.weights, resumed.weights):
        drop_fast_path_copies(weights)
    assert_same_weights(resumed.weights, whole.weights, 0)
    for updates, name in ((1, "adam"), (3, "fused_adam"), (4, "adam")):
        switched = fit("switched", name, updates)
    drop_fast_path_copies(switched.weights)
    # Without the low bits of the fp32 weights, a fifth of the halves would differ.
    differ = torch.cat([(x != whole.weights[k]).flatten() for k, x in switched.weights.items()])
    assert_same_weights(switched.weights, whole.weights, 2e-2 if precision else 2e-6)
    assert not precision or differ.float().mean() < 0.02


def sizes_of_the_state():
    from fairseq.trainer import Trainer

    step = Trainer.train_step

    def train_step(trainer, *args, **options):
        result, inner = step(trainer, *args, **options), trainer.optimizer.optimizer
        names = {x: name for name, x in trainer.model.named_parameters()}
        print("left out:", sorted({names[x][-6:] for x in names if x not in inner.masters}))
        print("same:", inner.state.keys() == inner.masters.keys())
        return result

    Trainer.train_step = train_step


def test_the_unused_weights_get_nothing_and_stock_generates(data, tmp_path):
    flags = f"{ADAM} {FP16} --optimizer fused_adam --max-update 1"
    fitted = train(data, tmp_path, flags, user_dir=None, prelude=[sizes_of_the_state])
    state = load_checkpoint_to_cpu(path := f"{tmp_path}/checkpoint_last.pt")
    has_copies = any(name.endswith("fc1_weight") for name in state["model"])
    assert ("left out: []" not in fitted.log) == has_copies and "same: True" in fitted.log
    off = {"FAIRSEQ_EXT_NO_REPAIRS": "optimizer-name"}
    assert "H-0" in run("generate", f"{data} --path {path} --cpu --max-len-b 3", env=off).log


@pytest.mark.parametrize("choice", ["optimizer._name=fused_adam", "+optimizer=fused_adam"])
@pytest.mark.sampled("_name")
def test_under_hydra_with_no_user_dir(data, tmp_path, choice):
    (tmp_path / "plain.yaml").write_text(
        "# @package _group_\n"
        f"task: {{_name: language_modeling, data: {data}/lm, tokens_per_sample: 16}}\n"
        "model: {_name: transformer_lm, decoder_layers: 1, decoder_ffn_embed_dim: 8}\n"
        "criterion: {_name: cross_entropy}\nlr_scheduler: {_name: fixed}\n"
        "dataset: {batch_size: 8, num_workers: 0, disable_validation: true}\n"
        "optimization: {max_update: 1, lr: [0.01]}\ncommon: {cpu: true}\n"
        "checkpoint: {no_save: true}\n" + "optimizer: {_name: adam}\n" * ("_name" in choice)
    )
    options = f"--config-dir {tmp_path} --config-name plain hydra.run.dir={tmp_path} {choice}"
    log = run("hydra-train", options, prelude=[sizes_of_the_state]).log
    assert "'_name': 'fused_adam', 'adam_betas'" in log and "same:" in log


@pytest.mark.sampled(NO_CASE)
def test_from_a_fresh_program(data, tmp_path):
    flags = f"{TRAINING} {TRANSFORMER} --optimizer fused_adam --max-update 1 --save-dir {tmp_path}"
    assert "done training" in execute(f"fairseq-train {data} {flags}").stdout
