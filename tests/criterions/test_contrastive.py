from functools import cache

import pytest
import torch

from fairseq_ext.criterions.registered.contrastive import ContrastiveConfig, ContrastiveCriterion
from tests.support.commands import ROOT, TRANSFORMER, assert_ranks_agree, assert_same_weights, train
from tests.support.models import assert_same_loss, build


def contrastive(data, folder, flags, **how):
    # --curriculum keeps the batches in order, so that two of 8 are one of 16.
    flags = f"--criterion contrastive --curriculum 9 --max-epoch 2 --no-save --lr 0.005 {flags}"
    model = "--arch dual_encoder --embed-dim 8 --dropout 0"
    return train(data, folder, flags, model=model, user_dir=ROOT / "examples/contrastive", **how)


@pytest.fixture(scope="module")
def joined(data, tmp_path_factory):
    flags = "--batch-size 16 --batch-size-valid 8 --contrastive-loss "
    return cache(lambda loss: contrastive(data, tmp_path_factory.mktemp("joined"), flags + loss))


@pytest.mark.parametrize(
    ("loss", "flags"),
    [
        ("clip", "--ddp-backend legacy_ddp"),
        ("clip", "--ddp-backend pytorch_ddp --gradient-cache-size 3"),
        ("siglip", "--ddp-backend pytorch_ddp"),
    ],
)
def test_two_ranks_and_a_dummy_batch_equal_the_joined_batch(data, tmp_path, joined, loss, flags):
    ranks = contrastive(data, tmp_path, f"--contrastive-loss {loss} {flags}", ranks=2)
    assert_ranks_agree(ranks)
    assert_same_weights(ranks.weights, joined(loss).weights)
    for tag in ("train_inner", "valid"):
        for key in ("loss", "accuracy_a_to_b", "accuracy_b_to_a", "logit_scale"):
            assert ranks.column(key, tag) == pytest.approx(
                joined(loss).column(key, tag), abs=1.1e-3
            )


class Towers(torch.nn.Module):
    def __init__(self, dropout=0.0, log_scale=1.0):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(5, 999), torch.nn.Dropout(dropout), torch.nn.Linear(999, 8)
        )
        self.log_scale = torch.nn.Parameter(torch.tensor(log_scale))

    def forward(self, x):
        a, b = self.net(x).chunk(2, 1)
        return {
            "a": a,
            "b": b,
            "logit_scale": self.log_scale.exp(),
            "pair_ids": (x[:, 0] * 9).long(),
        }


def loss_of(model, x, **settings):
    torch.manual_seed(1)
    sample = {"net_input": {"x": x}, "nsentences": len(x)}
    return ContrastiveCriterion(ContrastiveConfig(**settings), None)(model, sample)


def test_gradient_caching_is_exact_and_keeps_no_activations():
    model, x, saved = Towers(), torch.randn(10, 5), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: (saved.append(t.shape), t)[1], lambda t: t
    ):
        cached = loss_of(model, x, gradient_cache_size=4)[0]
    assert saved and not any(999 in shape for shape in saved)
    assert_same_loss(cached, loss_of(model, x)[0], model)


def test_gradient_caching_replays_dropout():
    model, x = Towers(dropout=0.5), torch.randn(10, 5)
    cached, forward = loss_of(model, x, gradient_cache_size=4)[0], model.forward

    def chunked_without_caching(x):
        outputs = [forward(chunk) for chunk in x.split(4)]
        joined = {key: torch.cat([o[key] for o in outputs]) for key in ("a", "b", "pair_ids")}
        return {**outputs[0], **joined}

    model.forward = chunked_without_caching
    expected = loss_of(model, x)[0]
    del model.forward
    assert_same_loss(cached, expected, model)


def test_a_runaway_temperature_is_capped():
    loss, size, log = loss_of(Towers(log_scale=20.0), torch.randn(6, 5))
    assert loss.isfinite() and log["logit_scale"] / size == 100


def test_a_model_with_another_output_is_told_the_contract(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion contrastive")
    with pytest.raises(
        ValueError, match="a dict with a, b, logit_scale; TransformerModel returned tuple"
    ):
        criterion(model, sample)
