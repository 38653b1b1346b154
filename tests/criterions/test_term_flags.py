"""Choosing terms, and what happens to flags and losses that are not chosen."""

import shutil

import pytest
import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks.translation import TranslationTask

from tests.support.catalogue import JOBS
from tests.support.commands import TRANSFORMER, train
from tests.support.models import MASKED_LM, assert_same_loss, build, logged
from tests.support.references import token_losses
from tests.support.tables import CLASSIFIER, train_classifier

FUSED = f"{TRANSFORMER} --criterion fused_label_smoothed_cross_entropy"


def cross_entropy(model, sample):
    return token_losses(model(**sample["net_input"])[0], sample["target"], ignore=1).sum()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("r3f,rdorp", "names 'rdorp', which is not a term; choose from r3f, rdrop, distill, model"),
        ("distill", "--teacher-path must name a checkpoint file, got None"),
        ("distill --teacher-path {teacher}:gone.pt", "a checkpoint file, got 'gone.pt'"),
        ("distill --distill-alpha 2", r"--distill-alpha must be in \[0, 1\], got 2"),
        ("r3f,rdrop --rdrop-alpha 1 --r3f-include-padding", "does not work with rdrop"),
        ("model --loss-weights a=0", "every weight in --loss-weights is 0"),
    ],
)
def test_what_cannot_apply_is_refused_at_the_start(data, teacher, flags, message):
    with pytest.raises(ValueError, match=message):
        build(data, f"{FUSED} --loss-terms {flags.format(teacher=teacher)}")


def give_the_task_an_eps():
    add_args = TranslationTask.add_args

    def add_own(parser):
        add_args(parser)
        parser.add_argument("--eps", type=float)

    TranslationTask.add_args = add_own


def test_a_flag_of_a_term_that_is_off_is_refused_unless_it_is_anothers(data, tmp_path):
    flags = "--criterion fused_cross_entropy --eps 0.3 --max-update 1 --no-save"
    refused = train(data, tmp_path, flags, check=False)
    assert "--eps would do nothing, since r3f is not in" in refused.log and not refused.records()
    assert train(data, tmp_path, flags, prelude=[give_the_task_an_eps]).records()


def test_a_tasks_flag_of_the_same_name_may_have_any_type(data, monkeypatch):
    add_args = TranslationTask.add_args

    def add_own(parser):
        add_args(parser)
        parser.add_argument("--eps", default="tiny")
        parser.add_argument("--distill-alpha", type=float, default=None)
        parser.add_argument("--noise-type", type=int, nargs="+", default=[1, 2])

    build(data, FUSED)  # registers the criterions
    monkeypatch.setattr(TranslationTask, "add_args", add_own)
    args = options.parse_args_and_arch(options.get_training_parser(), [str(data), *FUSED.split()])
    cfg = convert_namespace_to_omegaconf(args)
    task = tasks.setup_task(cfg.task)
    assert not task.build_criterion(cfg.criterion).terms
    vars(args).update(loss_terms="r3f", noise_type="normal")
    with pytest.raises(ValueError, match="--eps must be a number, got 'tiny'"):
        task.build_criterion(args)


@pytest.mark.parametrize(
    ("name", "default"),
    [
        ("label_smoothed_cross_entropy_r3f", "r3f"),
        ("fused_rdrop", "rdrop"),
        ("fused_distillation", "distill"),
    ],
)
def test_a_presets_terms_are_defaults_that_can_be_replaced(data, teacher, name, default):
    flags = f"{' '.join(JOBS[name]).format(teacher=teacher)} --criterion {name}"
    found = [
        list(build(data, f"{flags} {x}").criterion.terms)
        for x in ("", "--loss-terms model,model", "--loss-terms=")
    ]
    assert found == [[default], ["model"], []]


def test_a_teacher_whose_name_has_a_colon(data, teacher, tmp_path):
    path = shutil.copy(teacher, tmp_path / "at 12:00.pt")
    _, model, criterion, _ = build(data, f"{FUSED} --loss-terms distill --teacher-path '{path}'")
    assert len(criterion._teacher.models(model)) == 1


def test_a_classifiers_teacher_must_be_one_of_the_same_labels(data, tables, tmp_path):
    flags = f"{CLASSIFIER} --num-classes 3 --criterion sentence_prediction_r3f --loss-terms distill"
    flags += f" --teacher-path {tmp_path}/checkpoint_last.pt"
    train(data / "lm", tmp_path, "--criterion masked_lm --max-update 1", model=MASKED_LM)
    with pytest.raises(ValueError, match="has no classification head named"):
        build(tables / "data", flags)
    shutil.rmtree(tmp_path)
    train_classifier(tables / "data", tmp_path, "--max-update 1")
    other = shutil.copytree(tables / "data", tmp_path / "other")
    manifest = other / "fairseq_ext.json"
    manifest.write_text(manifest.read_text().replace("very good", "awful"))
    with pytest.raises(ValueError, match=r"predicts \['1', '0', 'very good'\] and the student"):
        build(other, flags)


@pytest.mark.parametrize("how", ["get_losses", "extra"])
def test_a_models_losses_are_added_or_warned_of_once(data, caplog, how):
    for flags in ("", "--loss-terms model"):
        _, model, criterion, sample = build(data, f"{FUSED} {flags}")
        weight = model.decoder.output_projection.weight
        own = {"size": weight.square().sum()}
        if how == "get_losses":
            model.get_losses = lambda *_, own=own: own
        else:
            model.register_forward_hook(lambda _, __, out, own=own: (out[0], {"losses": own}))
        for _ in range(2):
            expected = cross_entropy(model, sample) + bool(flags) * own["size"]
            torch.testing.assert_close(criterion(model, sample)[0], expected)
    assert caplog.text.count("supplies losses of its own, which are left out") == 1


@pytest.mark.parametrize("terms", ["model", "model,rdrop --rdrop-alpha 1"])
@pytest.mark.parametrize("builds", [False, True])
def test_a_models_loss_may_use_its_logits(data, caplog, terms, builds):
    _, model, criterion, sample = build(data, f"{FUSED} --loss-terms {terms}")
    model.get_losses = lambda output, _: {
        "size": (output[0].cumsum(1) if builds else output[0]).square().mean()
    }
    own = model.get_losses(model(**sample["net_input"]), None)["size"]
    expected = (1 + ("rdrop" in terms)) * cross_entropy(model, sample) + own
    assert_same_loss(criterion(model, sample)[0], expected, model)
    assert ("takes the logits path: cumsum at " in caplog.text) == builds
    assert ("takes the logits path" in caplog.text) == builds


def test_a_second_pass_that_is_the_first_not_to_fuse(data):
    flags = f"{FUSED} --loss-terms model,rdrop --rdrop-alpha 1"
    _, model, criterion, sample = build(data, flags)
    expected, passes = 2 * cross_entropy(model, sample), iter([False, True, True])
    model.get_losses = lambda *_: {}
    model.register_forward_hook(lambda _, __, out: (out[0] * 1, None) if next(passes) else out)
    assert_same_loss(criterion(model, sample)[0], expected, model)


def test_a_models_values_never_share_a_meter_with_the_criterions(data):
    flags = f"{FUSED} --report-accuracy --loss-terms model --log-keys nll_loss,heat"
    _, model, criterion, sample = build(data, flags)
    extra = {"losses": {"a": 2.0}, "nll_loss": 77, "heat": 3, "logs": {"correct": 1, "count": 4}}
    model.register_forward_hook(lambda _, __, out: (out[0], extra))
    shown = logged(criterion, *[criterion(model, sample)[2]] * 2)
    plain = build(data, f"{FUSED} --report-accuracy").criterion
    expected = logged(plain, *[plain(model, sample)[2]] * 2)
    own = {"model_nll_loss": 77, "heat": 3, "model_accuracy": 0.25, "correct": 1, "count": 4}
    own["loss_a"] = round(2 / sample["ntokens"], 3)
    assert shown == {**expected, **own, "loss": shown["loss"]}


def test_subtracting_the_targets_entropy_follows_the_share_of_each_view(data, teacher):
    flags = (
        f"{FUSED} --label-smoothing 0.1 --loss-terms rdrop,distill --rdrop-alpha 1 "
        f"--teacher-path {teacher} --distill-alpha 0.25 --drop-worst-ratio 0.3"
    )
    results = []
    for more in ("", "--subtract-target-entropy"):
        _, model, criterion, sample = build(data, f"{flags} {more}")
        model.set_num_updates(1)
        loss, kept, _ = criterion(model, sample)
        torch.testing.assert_close(criterion(model, sample, reduce=False)[0].sum(), loss)
        results.append(loss)
    entropy = torch.special.entr(torch.tensor([0.9, *[0.1 / 39] * 39])).sum()
    torch.testing.assert_close(results[0] - results[1], 2 * 0.75 * kept * entropy)


@pytest.mark.parametrize("name", ["sentence_prediction_r3f", "contrastive", "fused_ctc"])
@pytest.mark.sampled("fused_ctc")
def test_the_back_end_can_be_chosen(job, tmp_path, name):
    flags = "--max-update 1 --no-save --disable-validation"
    for backend in ("torch", "triton"):
        run = job(name, tmp_path, f"{flags} --loss-backend {backend}", prelude=[watch_kernels])
        assert ("KERNEL" in run.log) == (backend == "triton")


def watch_kernels():
    """As on a GPU, where `auto` would choose them."""
    from fairseq_ext.functional._engine import backends
    from fairseq_ext.functional._triton import launchers

    launch, backends._KERNEL_DEVICE = launchers._launch, "cpu"
    launchers._launch = lambda *x, **how: print("KERNEL") or launch(*x, **how)
