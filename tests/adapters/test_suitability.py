"""A task or model that a criterion cannot serve gets one sentence that names what to use."""

import pytest
import torch
from fairseq.models.wav2vec import Wav2Vec2CtcConfig, Wav2VecCtc

from tests.support.commands import DECODER, ENCODER, TRANSFORMER, train
from tests.support.models import LSTM, build
from tests.support.tables import CLASSIFIER

TOKEN_LEVEL = [
    "fused_label_smoothed_cross_entropy",
    "fused_cross_entropy",
    "fused_masked_lm",
    "label_smoothed_cross_entropy_r3f",
    "fused_rdrop --rdrop-alpha 1",
]


@pytest.mark.parametrize("criterion", TOKEN_LEVEL)
def test_non_autoregressive_and_ctc_models(data, criterion):
    flags = f"--task translation_lev --arch nonautoregressive_transformer {ENCODER} {DECODER}"
    _, model, ours, sample = build(data, f"{flags} --criterion {criterion}")
    with pytest.raises(ValueError, match=r"is non-autoregressive; use --criterion nat_loss$"):
        ours(model, sample)
    with pytest.raises(ValueError, match=r"Wav2VecCtc is a CTC model; use --criterion fused_ctc$"):
        ours(Wav2VecCtc(Wav2Vec2CtcConfig(), torch.nn.Identity()), sample)


@pytest.mark.parametrize("criterion", TOKEN_LEVEL)
def test_a_model_of_the_users_own_with_other_positions(data, criterion):
    _, model, ours, sample = build(data, f"{TRANSFORMER} --criterion {criterion}")
    sample["target"] = sample["target"][:, :3]
    with pytest.raises(
        ValueError, match=r"target of shape \(5, 3\); use --criterion fused_ctc for CTC"
    ):
        ours(model, sample)


@pytest.mark.parametrize("name", ["HubertModel", "Wav2Vec2Model", "Data2VecTextModel"])
def test_a_namesake_of_fairseqs_model_is_served(data, name):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion fused_cross_entropy")
    expected = criterion(model, sample)[0]
    model.__class__ = type(name, (type(model),), {"__module__": "mine.models"})
    model.load_state_dict(model.state_dict())
    assert criterion(model, sample)[0] == expected and not hasattr(model.encoder, "target_model")


def test_two_views_of_a_time_major_output_are_refused(data):
    _, model, criterion, sample = build(data, f"{TRANSFORMER} --criterion {TOKEN_LEVEL[-1]}")
    model.register_forward_hook(lambda _, __, output: (output[0].transpose(0, 1), output[1]))
    model.get_targets = lambda sample, _: sample["target"].T
    with pytest.raises(ValueError, match="need a batch-first output with 10 rows"):
        criterion(model, sample)


@pytest.mark.parametrize("criterion", ["fused_cross_entropy", "label_smoothed_cross_entropy_r3f"])
def test_a_classifier(tables, tmp_path, criterion):
    flags = f"--criterion {criterion} --num-classes 3"
    log = train(tables / "data", tmp_path, flags, model=CLASSIFIER, check=False).log
    assert log.strip().endswith("use --criterion sentence_prediction_r3f")
    assert "omegaconf" not in log


@pytest.mark.parametrize(
    ("flags", "needs"),
    [
        (f"{TRANSFORMER} --criterion fused_label_smoothed_cross_entropy_with_ctc", "a CTC output"),
        (
            f"{LSTM} --load-alignments "
            "--criterion fused_label_smoothed_cross_entropy_with_alignment",
            "returns its attention",
        ),
    ],
)
def test_a_model_without_the_second_output(data, flags, needs):
    _, model, criterion, sample = build(data, flags)
    with pytest.raises(ValueError, match=f"{needs}.* use --criterion fused_label_smoothed_cross"):
        criterion(model, sample)
