"""Entries of `net_input` that only look as if they had a row per sentence."""

import pytest
import torch

from fairseq_ext.adapters.batches import BatchLayout
from tests.support.commands import TRANSFORMER
from tests.support.models import assert_same_loss, build

R3F = "--criterion label_smoothed_cross_entropy_r3f --eps 0.1"


def test_a_square_mask_as_large_as_the_batch_is_not_doubled(data):
    length = build(data, f"{TRANSFORMER} {R3F}", sentences=9).sample["target"].shape[1]
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {R3F}", sentences=length)
    assert sample["target"].shape == (length, length)
    expected = build(data, f"{TRANSFORMER} {R3F}").criterion(model, sample)[0]
    forward, masks = model.forward, []
    model.forward = lambda mask, **inputs: (masks.append(mask), forward(**inputs))[1]
    sample["net_input"]["mask"] = torch.ones(length, length).triu()
    assert_same_loss(criterion(model, sample)[0], expected, model)
    assert masks and all(mask is sample["net_input"]["mask"] for mask in masks)


@pytest.mark.parametrize(("shape", "rows"), [(lambda b, t: (t, t), 4), (lambda b, t: (b, t), 8)])
def test_an_earlier_batch_settles_the_doubt(shape, rows):
    def batch(sentences, length):
        tokens = torch.zeros(sentences, length)
        return {"src_tokens": tokens, "extra": torch.zeros(shape(sentences, length))}

    layout = BatchLayout()
    assert not layout.is_known(batch(4, 4), 4)
    assert layout.is_known(batch(3, 5), 3) and layout.is_known(batch(4, 4), 4)
    doubled = layout.select(batch(4, 4), 4, torch.arange(8) // 2)
    assert (len(doubled["src_tokens"]), len(doubled["extra"])) == (8, rows)
