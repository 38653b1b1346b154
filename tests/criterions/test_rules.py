"""Our criterions under `check_criterion`, with the formula of each that needs no noise."""

from functools import partial

import pytest
from fairseq import checkpoint_utils

from fairseq_ext.testing import check_criterion
from tests.support.catalogue import JOBS
from tests.support.commands import TRANSFORMER
from tests.support.models import LANGUAGE_MODEL, MASKED_LM
from tests.support.references import kl, token_losses
from tests.support.tables import CLASSIFIER

SMOOTHED = "fused_label_smoothed_cross_entropy"


def cross_entropy(model, sample, *smoothing, prefix=0):
    logits, target = model(**sample["net_input"])[0], sample["target"]
    return token_losses(logits[:, prefix:], target[:, prefix:], *smoothing, ignore=1).sum()


def smoothed(*smoothing, **options):
    return lambda model, sample: cross_entropy(model, sample, *smoothing, **options)


@pytest.mark.parametrize(
    ("name", "flags", "reference", "model"),
    [
        ("fused_cross_entropy", "", cross_entropy, LANGUAGE_MODEL),
        ("fused_masked_lm", "", cross_entropy, MASKED_LM),
        ("fused_rdrop", "--rdrop-alpha 0", cross_entropy, TRANSFORMER),
        (SMOOTHED, "--label-smoothing 0.1 --report-accuracy", smoothed(0.1, "others"), None),
        (
            SMOOTHED,
            "--label-smoothing 0.1 --smooth-over all --z-loss 0.1",
            smoothed(0.1, "all", 0.1),
            None,
        ),
        (SMOOTHED, "--ignore-prefix-size 1 --sentence-avg", smoothed(prefix=1), TRANSFORMER),
        (f"{SMOOTHED}_with_alignment", "", None, JOBS[f"{SMOOTHED}_with_alignment"][0]),
        ("label_smoothed_cross_entropy_r3f", "--eps 0", cross_entropy, None),
    ],
    ids=["plain", "masked", "rdrop off", "smoothed", "z-loss", "prefix", "alignment", "r3f"],
)
def test_tokens(data, name, flags, reference, model):
    own_data = data if "alignment" in name else None
    check_criterion(name, flags, reference=reference, model=model, data=own_data)


@pytest.mark.parametrize("prefix", [0, 1])
@pytest.mark.sampled("1")
def test_distillation(data, teacher, prefix):
    (frozen,), _ = checkpoint_utils.load_model_ensemble([str(teacher)])

    def reference(model, sample):
        ours, theirs = (x(**sample["net_input"])[0][:, prefix:] for x in (model, frozen.eval()))
        soft = kl(theirs.detach() / 2, ours / 2)[sample["target"][:, prefix:] != 1].sum()
        return 0.7 * cross_entropy(model, sample, 0.1, "others", prefix=prefix) + 0.3 * 4 * soft

    flags = f"--teacher-path {teacher} --distill-alpha 0.3 --distill-temperature 2"
    flags += f" --label-smoothing 0.1 --ignore-prefix-size {prefix}"
    check_criterion("fused_distillation", flags, reference=reference, model=TRANSFORMER, data=data)


def test_classes(tables):
    check = partial(check_criterion, "sentence_prediction_r3f", data=tables / "data")
    check("--eps 0 --focal-gamma 2", model=f"{CLASSIFIER} --num-classes 3")


def test_ctc(data, recogniser):
    # An encoder with no group norm, through which padding would reach the frames.
    check = partial(check_criterion, model=recogniser("pre-norm", "big"), data=data / "audio")
    check("fused_ctc", "--loss-terms inter_ctc --inter-ctc-layers 1", tolerance=1e-3)


def test_a_rule_that_a_criterion_breaks_by_design():
    with pytest.raises(AssertionError, match="breaks the rule 'split'"):
        check_criterion(SMOOTHED, "--drop-worst-ratio 0.3", model=TRANSFORMER)
