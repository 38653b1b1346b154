import pytest
import torch.nn.functional as F

from fairseq_ext.testing import check_criterion
from tests.support.commands import ROOT, TRANSFORMER
from tests.support.processes import assert_success, launch


def cpo(model, sample):
    log_probs = model(**sample["net_input"])[0].log_softmax(-1).transpose(1, 2)
    rows = -F.nll_loss(log_probs, sample["target"], ignore_index=1, reduction="none").sum(1)
    chosen, rejected = rows[sample["pairs"]].unbind(1)
    # In this data a rejected translation is the longer one, and of the same source.
    sources = sample["net_input"]["src_tokens"]
    for better, worse in sample["pairs"]:
        assert (sample["target"][better] != 1).sum() + 2 == (sample["target"][worse] != 1).sum()
        assert sources[better].equal(sources[worse])
    return -(0.5 * (chosen - rejected)).sigmoid().log().sum() - chosen.sum()


def check(data, ranks):
    check_criterion(
        "cpo",
        "--cpo-beta 0.5",
        reference=cpo,
        model=f"--task preference_translation {TRANSFORMER}",
        data=data,
        user_dir=ROOT / "examples/preference",
        ranks=ranks,
    )


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.sampled("1")
def test_it_keeps_every_rule(preferences, ranks):
    # In a process of its own, which keeps this one's registries as they are.
    assert_success(launch(check, preferences, ranks))
