import pytest
import torch

from tests.support.commands import TRANSFORMER, assert_ranks_agree, train
from tests.support.models import assert_same_loss, build
from tests.support.references import symmetric, token_losses

RDROP = "--criterion fused_rdrop --label-smoothing 0.1 --rdrop-alpha 3 --dropout 0.3"


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_matches_the_plain_formula(data, backend):
    if backend == "triton" and torch.cuda.is_available():
        pytest.skip("this model is on the CPU, and the interpreter is off")
    pytest.importorskip(backend)
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {RDROP} --loss-backend {backend}")
    torch.manual_seed(2)
    loss, size, log = criterion(model, sample)
    torch.manual_seed(2)
    logits = model(**{key: x.repeat_interleave(2, 0) for key, x in sample["net_input"].items()})[0]
    views, target = (logits[0::2], logits[1::2]), sample["target"]
    divergence = symmetric(*views)[target != 1].sum() / 2
    smoothed = sum(token_losses(view, target, 0.1, "others", ignore=1).sum() for view in views)
    nll = sum(token_losses(view, target, ignore=1).sum() for view in views) / 2
    assert size == sample["ntokens"] and divergence > 1
    assert [log["rdrop_kl_loss"].item(), log["nll_loss"].item()] == pytest.approx(
        [divergence.item(), nll.item()], rel=1e-5
    )
    assert_same_loss(loss, smoothed + 3 * divergence, model)


def test_alpha_is_1_unless_it_is_given(data):
    losses = []
    for flags in ("", "--rdrop-alpha 1", "--rdrop-alpha 0"):
        flags = f"{TRANSFORMER} --criterion fused_rdrop --dropout 0.3 {flags}"
        _, model, criterion, sample = build(data, flags)
        losses.append(criterion(model, sample)[0])
    assert losses[0] == losses[1] > 1.5 * losses[2]


@pytest.mark.parametrize("backend", ["legacy_ddp", "pytorch_ddp"])
def test_trains_on_two_ranks(data, tmp_path, backend):
    run = train(
        data,
        tmp_path,
        f"{RDROP} --max-epoch 4 --no-save --lr 0.02 --ddp-backend {backend}",
        ranks=2,
    )
    assert_ranks_agree(run)
    assert run.column("loss", "train")[-1] < run.column("loss", "train")[0]
    assert all(run.column("rdrop_kl_loss")) and not any(run.column("rdrop_kl_loss", "valid"))
