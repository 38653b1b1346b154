"""`check_criterion` passes a sound criterion, and names the rule that a faulty one breaks."""

import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fairseq_ext.testing import check_criterion
from tests.support import faulty, unedited, warm  # noqa: F401
from tests.support.commands import DECODER, ENCODER, NO_CASE, TRANSFORMER, execute
from tests.support.models import CMLM, LANGUAGE_MODEL, MASKED_LM

ROUND_ROBIN = (
    "--task multilingual_translation --lang-pairs src-tgt --arch multilingual_transformer "
)
ROUND_ROBIN += f"{ENCODER} {DECODER}"


def formula(model, sample):
    live = sample["target"] != 1
    logits = model(**sample["net_input"])[0][live]
    spread = torch.distributions.Categorical(logits=logits).entropy().sum()
    return F.cross_entropy(logits, sample["target"][live], reduction="sum") - spread / 2


@pytest.mark.parametrize(
    "model", [None, LANGUAGE_MODEL, MASKED_LM], ids=["default", "language model", "masked"]
)
def test_a_sound_criterion_passes_and_nothing_is_disturbed(model):
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    with torch.no_grad():
        check_criterion("faulty", "--dropout 0.3", reference=formula, model=model)
    assert torch.get_rng_state().equal(states[0]) and (np.random.get_state()[1] == states[1]).all()
    assert logging.getLogger("fairseq_ext").isEnabledFor(logging.WARNING)


@pytest.mark.parametrize(
    ("fault", "rule", "message"),
    [
        ("mean", "split", r"the loss is .*\n.*returning a mean"),
        ("padding", "padding", r"the loss is .*\n.*scoring padded positions"),
        ("detach", "reference", r"the gradient of .*\n.*a term that is detached"),
        ("no-bias", "fused", r"on LSTMModel.*\n.*bias=head.bias"),
        ("mean-statistic", "split", "in validation, the logged length"),
        ("counts-dummies", "dummy", r"criterion.seen.*\n.*is_dummy_batch"),
        ("writes", "sample", r"sample\['net_input'\]\['src_lengths'\] has changed"),
    ],
)
def test_a_fault_is_named(fault, rule, message):
    with pytest.raises(AssertionError, match=rf"faulty breaks the rule '{rule}' .*{message}"):
        check_criterion("faulty", f"--fault {fault}", reference=formula)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("no-size", "sample_size is 0"), ("detached", "the loss is detached"), ("nan", "loss is nan")],
)
def test_a_loss_that_cannot_train_is_named_with_no_reference(fault, message):
    with pytest.raises(AssertionError, match=f"(?s)breaks the rule 'learns'.*{message}"):
        check_criterion("faulty", f"--fault {fault}", model=TRANSFORMER)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("fused_nat_loss", CMLM),
        ("nat_loss", CMLM),
        ("cross_entropy", None),
        ("fused_unedited", None),
    ],
)
def test_any_registered_criterion(name, model):
    check_criterion(name, model=model)


def test_a_reference_gets_the_batch_that_the_task_has_made():
    def masked_words(model, sample):
        inputs, target = sample["net_input"], sample["target"]
        out = model(inputs["src_tokens"], inputs["src_lengths"], sample["prev_target"], target)
        words, length = out["word_ins"], out["length"]
        loss = F.cross_entropy(words["out"][words["mask"]], target[words["mask"]])
        return loss + length["factor"] * F.cross_entropy(length["out"], length["tgt"])

    check_criterion("fused_nat_loss", model=CMLM, reference=masked_words)
    with pytest.raises(AssertionError, match="rule 'reference'"):
        check_criterion(
            "fused_nat_loss", "--label-smoothing 0.1", model=CMLM, reference=masked_words
        )


def test_a_rule_can_be_left_out():
    check_criterion("faulty", "--fault mean", model=TRANSFORMER, skip=["split"])


def test_two_ranks_catch_what_one_process_cannot():
    check_criterion("faulty", "--fault per-rank", model=TRANSFORMER)
    with pytest.raises(AssertionError, match=r"rule 'ranks' .* on rank 0, the update of"):
        check_criterion("faulty", "--fault per-rank", model=TRANSFORMER, ranks=2)


@pytest.mark.sampled(NO_CASE)
def test_a_sound_criterion_passes_on_two_ranks():
    check_criterion("faulty", ranks=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "unheard_of"}, "invalid choice: 'unheard_of'.*give user_dir"),
        ({"flags": "--no-such-flag"}, "unrecognized arguments: --no-such-flag"),
        (
            {"skip": ["pad"]},
            "skip names 'pad', which is no rule; choose from sample, learns, fused",
        ),
        ({"model": ROUND_ROBIN}, "does not hand its batches to the criterion"),
        ({"ranks": 3}, "ranks must be 1 or 2"),
    ],
)
def test_bad_arguments_raise_and_never_exit(arguments, message):
    with pytest.raises(ValueError, match=message):
        check_criterion(**{"name": "faulty", **arguments})


@pytest.mark.sampled(NO_CASE)
def test_it_needs_no_pytest():
    code = (
        "import sys; sys.modules['pytest'] = None; from fairseq_ext.testing import check_criterion;"
        "check_criterion('fused_cross_entropy')"
    )
    execute(f'python -c "{code}"')
