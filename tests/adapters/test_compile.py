"""A compiled model gives the eager one's loss, stays fused, and is compiled only once."""

import pytest
import torch

from tests.support.commands import NO_CASE, ROOT, TRANSFORMER, assert_same_weights, train
from tests.support.models import assert_same_loss, build

pytestmark = pytest.mark.slow
FUSED = "--criterion fused_label_smoothed_cross_entropy"
R3F = "--criterion label_smoothed_cross_entropy_r3f --eps 0.1"


def whole(model, **how):
    return torch.compile(model, **how)


def in_place(model, **how):
    model.compile(**how)
    return model


def decoder_alone(model, **how):
    model.decoder = torch.compile(model.decoder, **how)
    return model


@pytest.mark.parametrize(
    ("compile_model", "flags"), [(whole, R3F), (in_place, FUSED), (decoder_alone, FUSED)]
)
@pytest.mark.sampled("whole")
def test_one_batch(data, caplog, compile_model, flags):
    torch.compiler.reset()
    _, model, criterion, sample = build(data, f"{TRANSFORMER} {flags}")
    expected, graphs = [criterion(model, sample)[0] for _ in range(2)][1], []
    compiled = compile_model(model, backend=lambda g, _: graphs.append(g) or g.forward)
    criterion = build(data, f"{TRANSFORMER} {flags}").criterion
    criterion(compiled, sample)  # a first batch is checked, and not compiled
    assert_same_loss(criterion(compiled, sample)[0], expected, model)
    first = len(graphs)
    criterion(compiled, sample)
    assert len(graphs) == first > 0
    assert "logits path" not in caplog.text


@pytest.mark.sampled(NO_CASE)
def test_fairseq_train_on_two_ranks(data, tmp_path):
    flags = f"{FUSED} --max-update 2 --disable-validation --no-save"
    plugin = {"user_dir": ROOT / "tests/support/scripted"}
    compiled = train(data, tmp_path, f"{flags} --task compiled_translation", ranks=2, **plugin)
    assert "head is fused" in compiled.log and "compiling a graph" in compiled.log
    weights = {name.removeprefix("_orig_mod."): x for name, x in compiled.weights.items()}
    assert_same_weights(weights, train(data, tmp_path, f"{flags} --update-freq 2").weights)
