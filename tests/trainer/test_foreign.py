"""Someone else's criterion under fairseq's real commands, with our flags and the trainer's care."""

import re

import pytest
import torch

from tests.criterions.test_fused_names import UNEDITED, assert_same_run
from tests.support.commands import (
    NO_CASE,
    assert_ranks_agree,
    assert_same_weights,
    resumes_exactly,
    run,
    train,
)
from tests.support.models import CMLM
from tests.trainer.test_faults import LEGACY, assert_all_stop, out_of_memory

DROP_IN = "fused_label_smoothed_cross_entropy"


def we_are_installed():
    import fairseq_ext  # noqa: F401


def in_small_tiles():
    from fairseq_ext.functional._engine import tiles

    tiles._CPU_TILE = (1, 8, 8)


def job(data, folder, name, flags, prelude=(), **how):
    flags = f"--criterion {name} {flags}"
    return train(
        data, folder, flags, user_dir=UNEDITED, prelude=[we_are_installed, *prelude], **how
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("unedited", "--ddp-backend pytorch_ddp --update-freq 2"),
        ("by_hand", f"{LEGACY} --update-freq 3"),
        ("unedited", "--ddp-backend pytorch_ddp --checkpoint-activations"),
    ],
)
@pytest.mark.sampled("update-freq 2")
def test_two_ranks_with_terms_and_scores_equal_the_drop_in(data, tmp_path, name, flags):
    flags += (
        " --label-smoothing 0.1 --loss-terms r3f --eps 50% --loss-ramps r3f=2 --max-update 2"
        " --term-gradients-every 1 --batch-size 9 --report-generation bleu,chrf"
        " --generation-max-len-b 5 --best-checkpoint-metric chrf --no-save"
    )
    ours, theirs = (job(data, tmp_path, x, flags, ranks=2) for x in (f"fused_{name}", DROP_IN))
    assert_ranks_agree(ours)
    assert_same_run(ours, theirs)
    assert ours.column("gnorm_r3f")[-1] > 0 and ours.column("chrf", "valid")[0] is not None
    assert "higher is better for chrf" in ours.log


@pytest.mark.parametrize(
    ("name", "flags", "call"),
    [("unedited", "", 1), ("unedited", "--loss-terms r3f --update-freq 2", 3), ("by_hand", "", 0)],
)
@pytest.mark.sampled("unedited")
def test_ranks_stay_equal_after_one_runs_out_of_memory(data, tmp_path, name, flags, call):
    flags += f" {LEGACY} --max-update 3 --batch-size 4 --no-save"
    name, call = (f"fused_{name}", call) if call else ("fused_two_passes", 2)
    ours = job(data, tmp_path, name, flags, out_of_memory(call), ranks=2, timeout=100)
    assert_ranks_agree(ours)
    assert "Ran out of memory" in ours.outcomes[1].output and ours.column("num_updates") == [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize(("name", "call"), [("talkative", 1), ("secretive", 2)])
def test_a_criterion_that_communicates_stops_with_the_reason(data, tmp_path, name, call):
    flags, fault = f"{LEGACY} --max-update 3 --batch-size 4", out_of_memory(call)
    ours = job(data, tmp_path, f"fused_{name}", flags, fault, ranks=2, timeout=100, check=False)
    assert_all_stop(ours, "the criterion may communicate", rank=1)


def test_a_criterion_with_parameters_cannot_skip_a_batch_under_torchs_ddp(data, tmp_path):
    flags = "--ddp-backend pytorch_ddp --update-freq 2 --max-update 3 --batch-size 4"
    how = {"ranks": 2, "timeout": 100, "check": False}
    ours = job(data, tmp_path, "fused_learning", flags, out_of_memory(3), **how)
    assert_all_stop(ours, "for a criterion's parameters", rank=1)


@resumes_exactly
def test_a_run_resumes_exactly_and_its_checkpoint_opens_under_the_plain_name(data, tmp_path):
    flags = "--dropout 0.2 --fp16 --fp16-init-scale 4 --optimizer adam --lr 0.01 --loss-terms r3f"
    unbroken = job(data, tmp_path / "whole", "fused_unedited", f"{flags} --max-update 4")
    job(data, tmp_path, "fused_unedited", f"{flags} --max-update 2")
    resumed = job(data, tmp_path, "fused_unedited", f"{flags} --max-update 4")
    assert_same_weights(resumed.weights, unbroken.weights, tolerance=0)

    path = tmp_path / "checkpoint_last.pt"
    stored = torch.load(path, weights_only=False)["cfg"]["criterion"]
    assert stored["loss_terms"] == "r3f" and "rdrop_alpha" not in stored
    plain = "\"{'criterion': {'_name': 'unedited'}}\""
    words = f"{data} --user-dir {UNEDITED} --path {path} --cpu --log-format json"
    words += " --task translation --batch-size 8"
    how = {"prelude": [we_are_installed]}
    assert run("validate", f"{words} --model-overrides {plain}", **how).column("loss", "valid")
    scored = f"{words} --criterion fused_unedited --report-generation chrf --generation-max-len-b 5"
    assert run("validate", scored, **how).column("chrf", "valid")[0] is not None
    flags = flags.removesuffix("--loss-terms r3f") + "--max-update 5"
    assert job(data, tmp_path, "unedited", flags).column("num_updates") == [5]


@resumes_exactly
def test_a_run_whose_loss_is_a_row_expression_resumes_exactly(data, tmp_path):
    flags, how = "--dropout 0.2 --max-update", {"prelude": [in_small_tiles]}
    unbroken = job(data, tmp_path / "whole", "fused_confident", f"{flags} 4", **how)
    job(data, tmp_path, "fused_confident", f"{flags} 2", **how)
    resumed = job(data, tmp_path, "fused_confident", f"{flags} 4", **how)
    assert_same_weights(resumed.weights, unbroken.weights, tolerance=0)


def test_a_non_autoregressive_model_reports_the_bleu_of_fairseq_generate(data, tmp_path):
    import sacrebleu

    flags = "--criterion fused_nat_loss --optimizer adam --lr 0.01 --max-update 30"
    flags += " --report-generation bleu,chrf --validate-interval 100"
    trained = train(data, tmp_path, flags, model=CMLM)
    path = tmp_path / "checkpoint_last.pt"
    words = f"{data} --task translation_lev --path {path} --gen-subset valid --cpu --batch-size 8"
    lines = re.findall(r"^([TD])-(\d+)\t(?:\S+\t)?(.*)$", run("generate", words).log, re.MULTILINE)
    texts = ([text for kind, _, text in sorted(lines) if kind == x] for x in "DT")
    expected = sacrebleu.corpus_chrf(next(texts), [next(texts)]).score
    assert trained.column("chrf", "valid")[-1] == pytest.approx(expected, abs=0.01) and expected > 0


@pytest.mark.parametrize(
    ("flags", "model", "message"),
    [
        ("fused_nat_loss --report-generation bleu --generation-beam 2", CMLM, "no beam search"),
        ("fused_nat_loss --rdrop-alpha 2", CMLM, "since rdrop is not in --loss-terms"),
    ],
)
@pytest.mark.sampled(NO_CASE)
def test_a_flag_that_would_do_nothing_is_refused(data, tmp_path, flags, model, message):
    refused = train(data, tmp_path, f"--max-update 1 --criterion {flags}", model=model, check=False)
    assert refused.outcomes[0].code and message in refused.log
