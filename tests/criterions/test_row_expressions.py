"""Criterions that know nothing of us, under `fused_<name>`: their numbers and their products."""

import gc
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fairseq.criterions import label_smoothed_cross_entropy as stock
from fairseq.data import Dictionary
from torch import nn
from torch.autograd import Variable

from fairseq_ext.criterions._deferring import Deferring
from fairseq_ext.functional._engine import tiles
from tests.support.references import Operations, live_bytes

B, T, D, V = 8, 10, 16, 1000


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "_CPU_TILE", (1, 8, 8))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(V, D), nn.Linear(D, V)

    def forward(self, tokens):
        return self.head(self.embed(tokens)), None

    def get_normalized_probs(self, output, log_probs):
        return output[0].log_softmax(-1)

    def get_targets(self, sample, _):
        return sample["target"]


class Inherits(stock.LabelSmoothedCrossEntropyCriterion):
    pass


class LearnsFromNll(Inherits):
    def compute_loss(self, *args, **kwargs):
        loss, nll = super().compute_loss(*args, **kwargs)
        return loss + nll.sqrt(), nll


class Watches(LearnsFromNll):
    def compute_loss(self, model, output, *args, **kwargs):
        losses = super().compute_loss(model, output, *args, **kwargs)
        output[0].register_hook(torch.tanh)
        return losses


class AgreesWithItself(Inherits):
    def compute_loss(self, model, output, *args, **kwargs):
        loss, nll = super().compute_loss(model, output, *args, **kwargs)
        p, q = Variable(output[0].data).softmax(-1).chunk(2)[0], output[0].log_softmax(-1)[B // 2 :]
        return loss + F.kl_div(q, p, reduction="sum"), nll


def update(kind, fused, padded=False, batches=1):
    """The last batch's numbers, and its products in units of the head's."""
    torch.manual_seed(0)
    words = Dictionary()
    for word in range(V - len(words)):
        words.add_symbol(str(word))
    model, tokens = Model().double(), torch.randint(2, V, (2, B, T))
    tokens[1, :, T - 2 * padded :] = words.pad()
    criterion = kind(SimpleNamespace(target_dictionary=words), False, 0.1)
    if fused:
        criterion = partial(Deferring(criterion, criterion.task).method, criterion)
    sample = {"net_input": {"tokens": tokens[0]}, "target": tokens[1], "ntokens": B * T}
    for _ in range(batches):
        with Operations() as operations:
            loss, _, log = criterion(model, sample)
            gradients = torch.autograd.grad(loss, list(model.parameters()))
    return (loss, log, gradients), operations.multiply_adds / (B * T * D * V)


@pytest.mark.parametrize(
    ("kind", "padded", "products"),
    [
        (Inherits, False, 3),
        (Inherits, True, 2.4),
        (LearnsFromNll, True, 4.8),
        (Watches, True, None),
    ],
)
def test_stocks_compute_loss_takes_three_products(kind, padded, products):
    function = stock.label_smoothed_nll_loss
    (ours, count), (theirs, _) = (update(kind, fused, padded) for fused in (True, False))
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)
    assert products in (count, None) and stock.label_smoothed_nll_loss is function


def test_a_loss_that_a_project_has_replaced_stays_its_own(monkeypatch):
    function = stock.label_smoothed_nll_loss
    doubled = lambda *args, **kwargs: [2 * x for x in function(*args, **kwargs)]  # noqa: E731
    monkeypatch.setattr(stock, "label_smoothed_nll_loss", doubled)
    torch.testing.assert_close(update(Inherits, True)[0], update(Inherits, False)[0])


def test_an_nll_that_is_logged_with_its_graph_holds_no_features():
    kept = []

    class Keeps(Inherits):
        def compute_loss(self, *args, **kwargs):
            kept.append(losses := super().compute_loss(*args, **kwargs))
            return losses

    gc.freeze()
    update(Keeps, False)
    plain = live_bytes()
    update(Keeps, True)
    assert live_bytes() - plain < plain + 100


def test_a_kl_after_stocks_loss_shares_its_logits_from_the_second_batch_on():
    (ours, count), (theirs, _) = (update(AgreesWithItself, x, batches=2) for x in (True, False))
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)
    assert count == 3
