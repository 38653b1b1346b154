from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fairseq.checkpoint_utils import load_model_ensemble

from fairseq_ext.criterions import Criterion
from fairseq_ext.testing import check_criterion
from tests.support.commands import ROOT, TRANSFORMER
from tests.support.processes import assert_success, launch

DRAWN = []


def log_probs(model, sample):
    """`[2, B]`, of the chosen and the rejected. In this data the second is two words longer."""
    chosen, rejected = sample["pairs"].unbind(1)
    assert ((chosen != 1).sum(1) + 2).equal((rejected != 1).sum(1))
    assert chosen[chosen != 1].equal(sample["target"][sample["target"] != 1])
    sums = (
        F.nll_loss(scores(model, sample, x).transpose(1, 2), x, ignore_index=1, reduction="none")
        for x in (chosen, rejected)
    )
    return -torch.stack([x.sum(1) for x in sums])


def scores(model, sample, target):
    given = F.pad(target[:, :-1], (1, 0), value=2).masked_fill(target == 1, 1)
    return model(**{**sample["net_input"], "prev_output_tokens": given})[0].log_softmax(-1)


def cpo(_, model, sample):
    chosen, rejected = log_probs(model, sample)
    return -(0.5 * (chosen - rejected)).sigmoid().log().sum() - chosen.sum()


def dpo(frozen, model, sample):
    chosen, rejected = log_probs(model, sample) - log_probs(frozen, sample).detach()
    return -(0.5 * (chosen - rejected)).sigmoid().log().sum()


def on_policy_distillation(teacher, model, sample):
    drawn = DRAWN[-1][:, 0]
    assert drawn.shape != sample["target"].shape
    ours, theirs = scores(model, sample, drawn), scores(teacher, sample, drawn).detach()
    return (theirs.exp() * (theirs - ours)).sum(-1)[drawn != 1].sum()


def check(name, data, teacher, ranks):
    draw = Criterion.sample_sentences
    Criterion.sample_sentences = lambda *args: DRAWN.append(draw(*args)) or DRAWN[-1]
    (frozen,), _ = load_model_ensemble([str(teacher)])
    flags = {"cpo": "--cpo-beta 0.5", "dpo": "--dpo-beta 0.5"}.get(name, "")
    check_criterion(
        name,
        flags + f" --teacher-path {teacher}" * (name != "cpo"),
        reference=partial(globals()[name], frozen.eval()),
        model=f"--task {'preference_' * bool(flags)}translation {TRANSFORMER}",
        data=data,
        user_dir=ROOT / "examples/preference",
        ranks=ranks,
        skip=[] if flags else ["split"],
    )


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["cpo", "dpo", "on_policy_distillation"])
@pytest.mark.sampled("1")
def test_it_keeps_every_rule(preferences, teacher, name, ranks):
    # In a process of its own, which keeps this one's registries as they are.
    assert_success(launch(check, name, preferences, teacher, ranks))
