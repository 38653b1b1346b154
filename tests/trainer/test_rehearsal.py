"""Every criterion and term through the trainer, on storage that reports itself as `cuda`."""

import importlib
import re
from functools import partial

import pytest
import torch

from tests.support import rehearsal
from tests.support.catalogue import JOBS, PRETRAINING, SCRIPTED
from tests.support.commands import ROOT, TRANSFORMER, assert_ranks_agree, train
from tests.support.models import CMLM
from tests.support.processes import assert_success, launch
from tests.support.recognisers import MASKING
from tests.support.references import INTERPRETED

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="it needs Triton, and no real GPU")

SMOOTHED = "label_smoothed_cross_entropy"
# `contrastive` has no stock counterpart. It is held to what the plainest of fairseq's own takes.
STOCK = {
    **{name: name.removeprefix("fused_") for name in JOBS},
    **dict.fromkeys(("fused_distillation", "fused_rdrop", f"{SMOOTHED}_r3f"), SMOOTHED),
    "sentence_prediction_r3f": "sentence_prediction",
    "weighted_model_loss": "model",
}
TERMS = "--loss-terms r3f,rdrop,distill --rdrop-alpha 1 --teacher-path {teacher}"
OPTIONS = "--drop-worst-ratio 0.2 --z-loss 1e-4 --report-accuracy --ignore-prefix-size 1"
OPTIONS += " --corpus-weights train=0.5 --report-by-corpus --subtract-target-entropy"
PRECISIONS = {
    "fp32": "",
    "tf32": "",
    **{
        x: f"--{x}"
        for x in ("fp16", "memory-efficient-fp16", "bf16", "memory-efficient-bf16", "amp")
    },
}


def rehearse(edit=None):
    """Prints the waits of each update."""
    # First, so that the waits of our own hooks fall inside the step that is recorded.
    importlib.import_module("fairseq_ext.criterions")
    from fairseq.trainer import Trainer

    rehearsal.start()
    step = Trainer.train_step

    def counted(trainer, *args, **kwargs):
        rehearsal.waits.clear()
        result = step(trainer, *args, **kwargs)
        assert next(trainer.model.parameters()).is_cuda
        print("waits:", *rehearsal.waits, flush=True)
        return result

    Trainer.train_step = counted
    if edit:
        from fairseq.tasks import FairseqTask

        task_step = FairseqTask.train_step
        FairseqTask.train_step = lambda task, sample, *rest, **how: (
            edit(sample),
            task_step(task, sample, *rest, **how),
        )[1]


def allow_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True


def run(job, name, folder, flags, edit=None, precision="fp16", **how):
    flags = f"--fp16-init-scale 1 --max-update 3 --data-buffer-size 0 --no-save {flags}"
    prelude = [partial(rehearse, edit), *[allow_tf32] * (precision == "tf32")]
    how |= {"user_dir": SCRIPTED} if "self_regularised" in flags else {}
    return job(name, folder, f"{PRECISIONS[precision]} {flags}", prelude=prelude, cpu=False, **how)


def last_waits(result):
    return result.log.rpartition("waits:")[2].partition("\n")[0].split()


def assert_waits_no_more_than_stock(job, name, folder, flags):
    result = run(job, name, folder, flags)
    ours = last_waits(result)
    assert "logits path" not in result.log and "stock's path" not in result.log
    name = "fused_cross_entropy" if name == "contrastive" else name
    stock = last_waits(
        run(job, name, folder, f"--criterion {STOCK[name]}", own_flags=name in PRETRAINING)
    )
    # Two passes make two CTC losses, and torch's waits in each.
    twice = "with_ctc" in name and "r3f" in flags
    assert 0 < len(ours) <= len(stock) + twice * sum("ctc.py" in x for x in stock), (ours, stock)
    # The one wait of our own is for the log, once the update is done. CTC's are for the lengths.
    # Running statistics then read `gnorm` too.
    assert [
        x.partition(":")[0]
        for x in ours
        if x.startswith("_ext") and not re.search("ctc.py|frames.py", x)
    ] == [
        "_ext/metrics/_reducer.py",
        *["_ext/criterions/_monitor.py"] * ("--running-statistics" in flags),
    ]


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sampled("contrastive|hubert|masked_lm|r3f")
def test_a_criterion(job, tmp_path, name):
    backend = "--loss-backend torch" * (name not in ("weighted_model_loss", *PRETRAINING))
    assert_waits_no_more_than_stock(job, name, tmp_path, backend)


@pytest.fixture(scope="module")
def in_fp32():
    return {}


@pytest.mark.parametrize("precision", list(PRECISIONS)[1:])
@pytest.mark.parametrize("name", [*JOBS, "fused_nat_loss"])
@pytest.mark.sampled("hubert-(tf32|amp|bf16)|wav2vec-(tf32|amp)")
def test_every_precision_follows_fp32(job, in_fp32, tmp_path, name, precision):
    flags = "--loss-backend torch" * (name not in ("weighted_model_loss", *PRETRAINING))
    if name == "fused_ctc":
        flags += f" {MASKING}"
    elif name in PRETRAINING:
        flags += " --target-glu"
    elif name == "fused_nat_loss":
        name, flags = "fused_cross_entropy", f"{CMLM} --criterion {name}"
    if (name, flags) not in in_fp32:
        in_fp32[name, flags] = run(job, name, tmp_path, flags, precision="fp32")
    result, exact = run(job, name, tmp_path, flags, precision=precision), in_fp32[name, flags]
    assert "logits path" not in result.log and "stock's path" not in result.log
    assert result.column("num_updates") == [1, 2, 3]
    # Half precision draws other noise, and its quantiser picks other codes.
    for key, tolerance in {"loss": 0.03, "gnorm": 0.1}.items():
        assert result.column(key) == pytest.approx(exact.column(key), rel=tolerance)


@pytest.mark.parametrize("name", ["fused_cross_entropy", "fused_masked_lm", "fused_ctc"])
@pytest.mark.sampled("entropy")
def test_a_users_terms(job, teacher, tmp_path, name):
    terms = "confidence,states" if "cross" not in name else "everything,states,distill"
    flags = f"--loss-terms {terms} --loss-backend torch --term-gradients-every 2"
    flags += f" --teacher-path {teacher} --distill-divergence jsd" * ("distill" in terms)
    result = run(job, name, tmp_path, flags, user_dir=ROOT / "tests/support/own_terms")
    assert result.column("gnorm_states")[1] and "logits path" not in result.log
    waits = [
        x.partition(":")[0] for x in last_waits(result) if not re.search("ctc.py|frames.py", x)
    ]
    assert [x for x in waits if x.startswith("_ext")] == ["_ext/metrics/_reducer.py"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        (f"fused_{SMOOTHED}", f"{TERMS} {OPTIONS} --loss-backend torch --running-statistics"),
        (f"fused_{SMOOTHED}", f"{TERMS} --batch-size 2 --valid-subset test"),
        (
            f"fused_{SMOOTHED}",
            "--arch self_regularised --loss-terms model,r3f --loss-backend torch",
        ),
        (f"fused_{SMOOTHED}_with_ctc", "--loss-terms r3f --loss-backend torch"),
        (
            "fused_ctc",
            "--loss-terms cr_ctc,inter_ctc,r3f --inter-ctc-layers 1 --loss-backend torch {weights}",
        ),
        (
            "fused_masked_lm",
            "--loss-terms r3f,rdrop --rdrop-alpha 1 --loss-backend torch {weights}",
        ),
        (
            "sentence_prediction_r3f",
            "--focal-gamma 2 --class-weights balanced --loss-backend torch {weights}",
        ),
    ],
    ids=["everything", "kernels", "model", "speech", "ctc", "masked", "classes"],
)
@pytest.mark.sampled("everything|ctc")
def test_the_terms(job, teacher, tmp_path, name, flags):
    (tmp_path / "w").write_text("2\n" * {"fused_ctc": 6, "fused_masked_lm": 40}.get(name, 100))
    flags = flags.format(teacher=teacher, weights=f"--sentence-weights {tmp_path}/w")
    assert_waits_no_more_than_stock(job, name, tmp_path, flags)


def test_sampling_and_the_search(job, tmp_path):
    flags = "--loss-terms mrt --mrt-samples 2 --report-generation bleu,chrf --report-by-corpus"
    flags += " --generation-beam 2 --generation-max-len-b 5 --loss-backend torch --max-update 1"
    result = run(job, f"fused_{SMOOTHED}", tmp_path, flags)
    assert result.column("risk")[0] > 0 and result.records("valid")[-1]["chrf_valid"] > 0


@pytest.mark.parametrize("name", ["nat_loss", "unedited"])
@pytest.mark.sampled("unedited")
def test_another_criterions_fused_name(data, tmp_path, name):
    flags = (
        "--fp16 --fp16-init-scale 1 --max-update 2 --data-buffer-size 0 --no-save --batch-size 2"
    )
    flags += " --label-smoothing 0.1 --valid-subset test --criterion"
    how = {
        "model": CMLM if name == "nat_loss" else TRANSFORMER,
        "prelude": [rehearse],
        "cpu": False,
    }
    how["user_dir"] = ROOT / "tests/support/unedited"
    ours, stock = (train(data, tmp_path, f"{flags} {x}", **how) for x in (f"fused_{name}", name))
    waits = last_waits(ours), last_waits(stock)
    assert "head is fused" in ours.log and 0 < len(waits[0]) <= len(waits[1]), waits
    assert ours.column("loss") == pytest.approx(stock.column("loss"), abs=0.02)


@pytest.mark.parametrize("name", ["contrastive", f"fused_{SMOOTHED}", "sentence_prediction_r3f"])
@pytest.mark.sampled("smoothed")
def test_two_ranks_send_only_what_is_on_the_device(job, tmp_path, name):
    flags = "--ddp-backend legacy_ddp --loss-backend torch --running-statistics"
    result = run(job, name, tmp_path, flags, ranks=2)
    assert result.column("num_updates") == [1, 2, 3]
    assert_ranks_agree(result)
    if name != "contrastive":
        stock = run(
            job,
            name,
            tmp_path,
            f"--ddp-backend legacy_ddp --criterion {STOCK[name]}",
            ranks=2,
            own_flags=False,
        )
        assert len(last_waits(result)) <= len(last_waits(stock))


def replace_target(sample):
    sample["target"] = sample["target"].clamp(max=9)


def change_target(sample):
    sample["target"].clamp_(max=9)


def change_target_unseen(sample):
    sample["target"].data.clamp_(max=9)


@pytest.mark.parametrize("edit", [replace_target, change_target])
def test_a_task_that_changes_the_target_is_obeyed(job, tmp_path, edit):
    ours, stock = (
        run(job, "fused_cross_entropy", tmp_path, flags, edit).column("loss")
        for flags in ("--loss-backend torch", "--criterion cross_entropy")
    )
    assert ours == pytest.approx(stock, abs=0.005)


def test_a_change_that_leaves_no_trace_stops_the_run(job, tmp_path):
    result = run(job, "fused_cross_entropy", tmp_path, "", change_target_unseen, check=False)
    assert "target was changed through .data" in result.log and result.outcomes[0].code


def misplace():
    rehearsal.start()
    ones = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="both cuda and cpu"):
        ones + torch.ones(3)
    assert (ones * torch.tensor(2.0)).is_cuda and not rehearsal.waits
    ones.sum().item(), ones.cpu(), ones[ones > 0], torch.ones(2).to("cuda"), ones[torch.arange(2)]
    assert len(rehearsal.waits) == 5
    torch.ones(2).pin_memory().to("cuda", non_blocking=True)
    assert len(rehearsal.waits) == 5
    torch.ones(2).to("cuda", non_blocking=True)
    assert len(rehearsal.waits) == 6


def test_the_rehearsal_notices_mixed_devices_and_waits():
    assert_success(launch(misplace))
