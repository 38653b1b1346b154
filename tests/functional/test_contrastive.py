import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fairseq_ext.functional import contrastive_loss, siglip_loss
from tests.support.pool import on_ranks
from tests.support.references import (
    ALLOWANCE,
    Operations,
    assert_within_budget,
    on_devices,
    value_and_gradients,
    widened,
)


def plain_scores(a, b, scale, ids):
    scores, match = widened(scale * a @ b.T), torch.eye(len(a), device=a.device).bool()
    duplicates = torch.zeros_like(match) if ids is None else (ids[:, None] == ids) & ~match
    return scores, match, duplicates


def plain(kind, ids, a, b, scalars):
    scores, match, duplicates = plain_scores(a, b, scalars[0], ids)
    if kind == "siglip":
        return -(F.logsigmoid((2 * match - 1) * (scores + scalars[1])) * ~duplicates).sum(1)
    scores = scores.masked_fill(duplicates, -torch.inf)
    return -(scores.log_softmax(0) + scores.log_softmax(1)).diagonal() / 2


def ours(kind, ids, a, b, scalars, **options):
    if kind == "siglip":
        return siglip_loss(
            a, b, logit_scale=scalars[0], logit_bias=scalars[1], pair_ids=ids, **options
        )
    return contrastive_loss(a, b, logit_scale=scalars[0], pair_ids=ids, **options)


def pairs(rows, device="cpu"):
    a, noise = torch.randn(2, rows, 6, dtype=torch.float64, device=device)
    return [F.normalize(a), F.normalize(a + noise), a.new_tensor([5.0, -2.0])]


@on_devices
@pytest.mark.parametrize("dtype", ALLOWANCE)
@pytest.mark.parametrize("kind", ["clip", "siglip"])
@pytest.mark.parametrize(
    ("reduction", "with_ids"), [("mean", False), ("sum", True), ("none", True)]
)
def test_matches_the_formula(device, dtype, kind, reduction, with_ids):
    ids = torch.randint(6, (13,), device=device) if with_ids else None
    reduce = {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction]
    assert_within_budget(
        lambda *inputs: ours(kind, ids, *inputs, reduction=reduction).loss,
        lambda *inputs: reduce(plain(kind, ids, *inputs)),
        pairs(13, device),
        dtype,
    )


def test_many_tiles_in_linear_memory():
    inputs = pairs(2100)
    with Operations() as operations:
        result = value_and_gradients(lambda *x: ours("clip", None, *x).loss, inputs)
    assert operations.largest <= 512 * 2100
    torch.testing.assert_close(
        result, value_and_gradients(lambda *x: plain("clip", None, *x).mean(), inputs)
    )


def check_ranks(splits):
    for counts, kind, reduction, with_ids in itertools.product(
        splits, ["clip", "siglip"], ["sum", "mean"], [False, True]
    ):
        torch.manual_seed(0)
        rank, total = dist.get_rank(), sum(counts)
        rows = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
        whole, ids = (
            [x.requires_grad_() for x in pairs(total)],
            torch.randint(3, (total,)) if with_ids else None,
        )
        losses = plain(kind, ids, *whole)
        divisor = max(total, 1) if reduction == "mean" else 1
        expected = torch.autograd.grad(losses.sum() / divisor, whole)
        own = [x.detach().requires_grad_() for x in (whole[0][rows], whole[1][rows], whole[2])]
        result = ours(kind, ids[rows] if with_ids else None, *own, reduction=reduction)
        a, b, scalars = torch.autograd.grad(result.loss, own)
        dist.all_reduce(scalars)
        torch.testing.assert_close(
            (a, b, scalars), (expected[0][rows], expected[1][rows], expected[2])
        )
        torch.testing.assert_close(
            result.loss, losses[rows if reduction == "sum" else ...].sum() / divisor
        )
        if total:
            scores, _, duplicates = plain_scores(whole[0], whole[1], 1, ids)
            hits = [
                scores.masked_fill(duplicates, -9).argmax(dim) == torch.arange(total)
                for dim in (1, 0)
            ]
            assert [result.correct_a_to_b, result.correct_b_to_a] == [
                hit[rows].sum() for hit in hits
            ]
    with pytest.raises(ValueError, match="they must match" if rank else "rank 1 was given bad"):
        contrastive_loss(torch.ones(2, 3), torch.ones(2 + rank, 3), logit_scale=1)


@pytest.mark.parametrize("splits", [[(3, 1), (0, 5), (0, 0)], [(4, 0, 7)]])
def test_unequal_batches_give_the_single_process_result(splits):
    assert not any(on_ranks(len(splits[0]), check_ranks, splits))
