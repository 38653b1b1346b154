"""Whatever a model does with its logits, the loss is the stock criterion's."""

import pytest
import torch

from tests.criterions.test_label_smoothed import FUSED, STOCK
from tests.support.commands import ENCODER, TRANSFORMER
from tests.support.models import assert_same_loss, build
from tests.support.references import Operations


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def after_forward(change):
    def alter(model):
        model.register_forward_hook(lambda _, __, output: (change(output[0]), output[1]))

    return alter


def with_temperature(model):
    model.get_normalized_probs = lambda output, log_probs: (output[0] / 2).log_softmax(-1)


def with_hook(model):
    model.decoder.output_projection.register_forward_hook(lambda _, __, logits: logits.tanh())


def with_weight_norm(model):
    torch.nn.utils.parametrizations.weight_norm(model.decoder.output_projection)


def with_transform(model):
    decoder = model.decoder
    layers = (torch.nn.Linear(16, 8), torch.nn.GELU(), torch.nn.Linear(8, len(decoder.dictionary)))
    decoder.output_projection = torch.nn.Sequential(*layers)


def in_place(logits):
    logits[..., 0] = -5
    return logits


def compare(data, caplog, flags, alter=None):
    _, model, fused, sample = build(data, f"{flags} {FUSED}")
    stock = build(data, f"{flags} {STOCK}").criterion
    if alter:
        alter(model)
    for _ in range(2):
        torch.manual_seed(3)
        loss = fused(model, sample)[0]
        torch.manual_seed(3)
        assert_same_loss(loss, stock(model, sample)[0], model)
    return caplog.text.count("takes the logits path")


@pytest.mark.parametrize(
    "alter",
    [
        with_temperature,
        with_hook,
        after_forward(lambda logits: logits * 2),
        after_forward(in_place),
        after_forward(Doubling.apply),
        after_forward(lambda logits: logits.log_softmax(1)),
    ],
)
def test_a_head_that_is_not_linear_takes_the_logits_path(data, caplog, alter):
    assert compare(data, caplog, f"{TRANSFORMER} --dropout 0.3", alter) == 1


def test_a_decoder_that_projects_inline(data, caplog):
    flags = (
        f"--arch lightconv {ENCODER} --decoder-embed-dim 16 --decoder-layers 1 "
        "--encoder-kernel-size-list [3] --decoder-kernel-size-list [3]"
    )
    assert compare(data, caplog, flags) == 1


def test_an_adaptive_softmax_trains(data, caplog):
    flags = f"{TRANSFORMER} --adaptive-softmax-cutoff 10"
    _, model, fused, sample = build(data, f"{flags} {FUSED} --label-smoothing 0")
    live = sample["target"] != 1
    features = model(**sample["net_input"])[0][live]
    clusters = zip(*model.decoder.adaptive_softmax(features, sample["target"][live]))
    expected = sum(torch.nn.functional.cross_entropy(*pair, reduction="sum") for pair in clusters)
    assert_same_loss(fused(model, sample)[0], expected, model)
    assert "logits path: the model uses an adaptive softmax" in caplog.text


@pytest.mark.parametrize("alter", [with_weight_norm, with_transform])
def test_a_custom_head_that_ends_in_a_linear_map_is_fused(data, caplog, alter):
    assert compare(data, caplog, TRANSFORMER, alter) == 0


def test_z_loss_refuses_a_model_without_logits(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED} --z-loss 0.1")
    with_temperature(model)
    with pytest.raises(ValueError, match="set --z-loss 0"):
        criterion(model, sample)


def test_the_logits_matrix_is_never_made(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {FUSED}", sentences=40)
    model.decoder.output_projection = torch.nn.Linear(16, 5000)
    with Operations() as operations:
        criterion(model, sample)[0].backward()
    assert operations.largest <= sample["ntokens"] * 5000 < sample["target"].numel() * 5000
