"""A flag takes effect or is refused, and a score is maximised by everything that reads it."""

import copy
from dataclasses import dataclass
from functools import cache

import pytest
from fairseq import checkpoint_utils, options, tasks
from fairseq.criterions import register_criterion
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.trainer import Trainer

from fairseq_ext.criterions import Criterion, CriterionConfig, GenerationConfig
from fairseq_ext.metrics import Mean
from tests.support.commands import TRANSFORMER, USER_DIR, run
from tests.support.models import HUBERT, build, logged, parsed
from tests.support.recognisers import MASKING
from tests.support.tables import CLASSIFIER

NAME = "fused_label_smoothed_cross_entropy"
FUSED = f"{TRANSFORMER} --criterion {NAME}"
JOB = "--cpu --optimizer sgd --lr 1 --lr-scheduler reduce_lr_on_plateau --batch-size 4"


@cache
def config(data, flags):
    return convert_namespace_to_omegaconf(copy.deepcopy(parsed(data, f"{flags} {JOB}")))


def trainer_of(data, flags, **changes):
    """`changes` are by section. Hydra would take a second to convert each set of flags."""
    cfg = copy.deepcopy(config(data, flags))
    for section, values in changes.items():
        for name, value in values.items():
            cfg[section][name] = value
    task = tasks.setup_task(cfg.task)
    return Trainer(cfg, task, task.build_model(cfg.model), task.build_criterion(cfg.criterion))


@pytest.mark.parametrize(
    ("flag", "value", "partner"),
    [
        ("running_keys", "loss", {"running_statistics": True}),
        ("running_window", 3, {"running_statistics": True}),
        ("drop_worst_after", 3, {"drop_worst_ratio": 0.1}),
        ("term_gradients_every", 1, {"loss_terms": "r3f"}),
        ("smooth_over", "all", {"label_smoothing": 0.1}),
        ("generation_beam", 2, {"report_generation": "chrf"}),
        ("generation_lenpen", 0.0, {"report_generation": "chrf"}),
        ("generation_max_len_a", 2, {"report_generation": "chrf"}),
        ("generation_max_len_b", 2, {"report_generation": "chrf"}),
        ("generation_post_process", "none", {"loss_terms": "mrt"}),
        ("bleu_tokenize", "zh", {"report_generation": "bleu"}),
        ("bleu_tokenize", "zh", {"loss_terms": "mrt", "mrt_metric": "bleu"}),
    ],
)
def test_a_flag_without_its_partner_is_refused(data, flag, value, partner):
    if config(data, FUSED).criterion[flag] == value:
        pytest.skip("the default on this copy of fairseq")
    with pytest.raises(ValueError, match=f"--{flag.replace('_', '-')} would do nothing without"):
        trainer_of(data, FUSED, criterion={flag: value})
    trainer_of(data, FUSED, criterion={flag: value, **partner})


def test_a_run_may_stop_before_a_flag_takes_effect(data):
    flags = {"drop_worst_ratio": 0.1, "drop_worst_after": 100}
    trainer_of(data, FUSED, criterion=flags, optimization={"max_update": 1})


@pytest.mark.parametrize("name", ["fused_hubert", "weighted_model_loss", "term"])
def test_a_log_key_that_the_model_lacks_is_named_once(data, caplog, name):
    flags = {"fused_hubert": f"{HUBERT} --criterion {name}", "term": f"{FUSED} --loss-terms model"}
    keys = "\"['features_pen','atn']\"" if name == "fused_hubert" else "atn"
    flags = flags.get(name, f"{TRANSFORMER} --criterion {name}")
    _, model, criterion, sample = build(data, f"{flags} --log-keys {keys}")
    model.get_losses = lambda *_: {"own": next(model.parameters()).sum()}
    for _ in range(2):
        criterion(model, sample)
    assert caplog.text.count("--log-keys names") == caplog.text.count("names 'atn'") == 1


def test_scores_need_validation(data):
    with pytest.raises(ValueError, match="--report-generation would do nothing with --disable-v"):
        changes = {"report_generation": "chrf"}, {"disable_validation": True}
        trainer_of(data, FUSED, criterion=changes[0], dataset=changes[1])


def test_the_best_checkpoints_score_must_be_reported(data):
    changes = {"report_generation": "bleu"}, {"best_checkpoint_metric": "chrf"}
    with pytest.raises(ValueError, match="will not be logged; give --report-generation chrf"):
        trainer_of(data, FUSED, criterion=changes[0], checkpoint=changes[1])


def test_a_task_that_goes_round_the_criterion_cannot_report(data):
    task, model, criterion, sample = build(data, f"{FUSED} --report-generation chrf")
    task.valid_step = lambda x: criterion.compute_loss(model, model(**x["net_input"]), x)
    with pytest.raises(ValueError, match="calls compute_loss and not the criterion"):
        task.valid_step(sample)


def test_cr_ctc_needs_masks(data, recogniser):
    flags = f"{recogniser('wav2vec')} --criterion fused_ctc --loss-terms cr_ctc {MASKING}"
    trainer_of(data, flags).begin_epoch(1)
    for model in ({"apply_mask": False}, {"mask_prob": 0}):
        with pytest.raises(ValueError, match="masks nothing; give --apply-mask"):
            trainer_of(data, flags, model=model).begin_epoch(1)


def test_a_classifier_has_no_padding_to_include(tables):
    flags = f"{CLASSIFIER} --num-classes 3 --criterion sentence_prediction_r3f"
    with pytest.raises(ValueError, match="--r3f-include-padding would do nothing"):
        trainer_of(tables / "data", f"{flags} --r3f-include-padding").begin_epoch(1)


def rates(trainer, scores):
    return [trainer.lr_step(epoch, score) for epoch, score in enumerate(scores)]


@pytest.mark.parametrize("metric", ["chrf", "bleu", "accuracy", "nll_loss"])
def test_the_schedule_and_the_checkpoints_agree_on_what_is_better(data, metric):
    flags = {"report_generation": "bleu,chrf", "report_accuracy": True}
    trainer = trainer_of(
        data, FUSED, criterion=flags, checkpoint={"best_checkpoint_metric": metric}
    )
    higher = metric != "nll_loss"
    assert trainer.cfg.checkpoint.maximize_best_checkpoint_metric == higher
    scores = [20, 30, 40, 35] if higher else [40, 30, 20, 25]
    assert rates(trainer, scores) == pytest.approx([1, 1, 1, 0.1])


def test_every_score_is_maximised_and_no_error_is(data, tables, recogniser):
    classifier = f"{CLASSIFIER} --criterion sentence_prediction_r3f --num-classes 3"
    jobs = [
        (
            tables / "data",
            f"{classifier} --report-acc-and-f1 --positive-label 0",
            "accuracy f1 f1_macro mcc acc_and_f1 pearson",
            "loss mse",
        ),
        (data, f"{HUBERT} --criterion fused_hubert", "correct_m_0 correct_u_0", "loss_m_0 ppl"),
        (data, f"{TRANSFORMER} --criterion contrastive", "accuracy_a_to_b accuracy_b_to_a", "loss"),
        (data, f"{TRANSFORMER} --criterion fused_wav2vec", "accuracy", "loss"),
        (data, f"{TRANSFORMER} --criterion weighted_model_loss", "accuracy", "loss"),
        (data, f"{recogniser('wav2vec')} --criterion fused_ctc", "", "wer uer raw_wer"),
    ]
    for folder, flags, higher, lower in jobs:
        maximizes = build(folder, flags).criterion._hooks.statistics.maximizes
        assert all(map(maximizes, higher.split())) and not any(map(maximizes, lower.split()))


@dataclass
class GeneratingConfig(GenerationConfig, CriterionConfig):
    pass


def test_any_criterion_with_the_flags_reports(data):
    @register_criterion("generating", dataclass=GeneratingConfig)
    class Generating(Criterion):
        def __init__(self, cfg, task):
            super().__init__(cfg, task)
            self.statistics = (Mean("loss"),)

        def compute(self, model, sample):
            return {"loss": model(**sample["net_input"])[0].sum(), "sample_size": 1}

    found = []
    for name in ("generating", NAME):
        flags = f"{TRANSFORMER} --criterion {name} --report-generation chrf"
        _, model, criterion, sample = build(data, f"{flags} --generation-max-len-b 5")
        found.append(logged(criterion, criterion(model.eval(), sample)[2])["chrf"])
    assert found[0] == found[1] > 0


def test_validate_scores_a_stock_checkpoint(data, teacher):
    flags = f"{data} --path {teacher} --user-dir {USER_DIR} --cpu --batch-size 8 --log-format json"
    flags += " --task translation --criterion fused_cross_entropy --report-generation chrf"
    (record,) = run("validate", f"{flags} --generation-max-len-b 5").records("valid")
    assert record["chrf"] > 0 and record["loss"] > 0


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss_terms": "r3f"}, "--loss-terms would do nothing in validation"),
        ({"sentence_weights": "w.txt"}, "--sentence-weights would do nothing in validation"),
        ({"rdrop_alpha": 3}, "--rdrop-alpha would do nothing in validation"),
        ({"running_statistics": True}, "--running-statistics would do nothing in validation"),
        ({"log_keys": "heat"}, "--log-keys would do nothing without model"),
        ({"generation_beam": 2}, "--generation-beam would do nothing without --report-gen"),
        ({"criterion": None, "report_generation": "chrf"}, "give --criterion fused_"),
    ],
    ids=range(7),
)
def test_validate_refuses_what_it_would_not_use(data, teacher, given, message):
    overrides = {name: x for name, x in {"criterion": NAME, **given}.items() if x is not None}
    with pytest.raises(ValueError, match=message):
        checkpoint_utils.load_checkpoint_to_cpu(str(teacher), overrides)


@pytest.mark.parametrize("parser", [options.get_generation_parser, options.get_eval_lm_parser])
def test_a_command_that_builds_no_criterion_refuses_our_flags(data, parser):
    words = [str(data), "--criterion", NAME, "--label-smoothing", "0.1"]
    options.parse_args_and_arch(parser(), words)
    for flag, value in (("--report-generation", "chrf"), ("--eps", "1")):
        with pytest.raises(ValueError, match=f"{flag} would do nothing, since this command"):
            options.parse_args_and_arch(parser(), [*words, flag, value])
