"""wav2vec 2.0 and HuBERT, from Hugging Face and back."""

import pytest
import soundfile
import torch
import transformers
from fairseq import checkpoint_utils

from examples.speech.run import transcribe_with_transformers
from fairseq_ext.files import InputError
from fairseq_ext.tools.conversion.export_hf import export_hf
from fairseq_ext.tools.conversion.import_hf import import_hf
from fairseq_ext.tools.transcription.recogniser import Recogniser
from tests.support.catalogue import STEADY
from tests.support.commands import train
from tests.support.hugging_face import save_tiny_speech
from tests.support.models import build
from tests.support.recognisers import fine_tuning

LARGE = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
BLANK_LAST = {"tokens": ["B", "|", "A", "C", "[UNK]", "[PAD]"], "blank": "[PAD]"}
# In the order of the test data's dictionary.
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", *"ABC|"]


def converted(folder, *model, **settings):
    source = save_tiny_speech(*model, folder / "hf", **settings)
    import_hf(str(source), folder / "imported")
    return source, folder / "imported/model.pt"


def transcripts(checkpoint, clips):
    recogniser = Recogniser(checkpoint, None, max_seconds=60, cpu=True)
    return [recogniser([soundfile.read(clip, dtype="float32")[0]]) for clip in clips]


@pytest.fixture
def clips(data):
    return sorted(data.glob("audio/*valid.wav"))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("wav2vec2", {}),
        ("wav2vec2", {**LARGE, **BLANK_LAST, "normalize": True}),
        ("hubert", BLANK_LAST),
        ("hubert", {**LARGE, "normalize": True}),
    ],
)
@pytest.mark.sampled("settings[12]")
def test_a_recogniser_writes_the_same_there_and_back(kind, settings, clips, tmp_path):
    source, checkpoint = converted(tmp_path, kind, "ForCTC", **settings)
    expected = transcribe_with_transformers(source, clips)
    assert len(set(expected)) == 6 and (kind == "hubert" or " " in "".join(expected))
    # The checkpoint holds all that it needs.
    checkpoint = checkpoint.rename(tmp_path / "moved.pt")
    (tmp_path / "imported/dict.ltr.txt").unlink()
    assert transcripts(checkpoint, clips) == expected
    export_hf(checkpoint, tmp_path / "exported")
    assert transcribe_with_transformers(tmp_path / "exported", clips) == expected


@pytest.mark.parametrize(
    ("kind", "head"), [("wav2vec2", "ForPreTraining"), ("wav2vec2", ""), ("hubert", "")]
)
@pytest.mark.sampled("PreTraining|hubert")
def test_a_pretrained_model_keeps_every_weight_and_serves_as_w2v_path(data, kind, head, tmp_path):
    source, checkpoint = converted(tmp_path, kind, head, layerdrop=0.25, mask_time_prob=0.3)
    export_hf(checkpoint, tmp_path / "exported")
    load = getattr(transformers, f"AutoModel{head}").from_pretrained
    theirs, back = load(source), load(tmp_path / "exported")
    torch.testing.assert_close(back.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert (back.config.layerdrop, back.config.mask_time_prob) == (0.25, 0.3)

    flags = fine_tuning(kind, checkpoint)
    _, model, _, sample = build(data, f"{flags} --criterion fused_ctc", sentences=1)
    audio = sample["net_input"]["source"]
    ours = model.w2v_encoder.w2v_model.eval()(audio, mask=False, features_only=True)["x"]
    torch.testing.assert_close(ours, theirs.base_model(audio)[0], rtol=1e-4, atol=1e-4)


def test_the_imported_pretraining_head_scores_as_hugging_faces(tmp_path):
    source, checkpoint = converted(tmp_path, "wav2vec2", "ForPreTraining")
    (ours,), _ = checkpoint_utils.load_model_ensemble([str(checkpoint)])
    theirs, audio = (
        transformers.AutoModelForPreTraining.from_pretrained(source),
        torch.rand(1, 4000),
    )
    expected = theirs(audio)
    states = ours.eval()(audio, mask=False, features_only=True)
    targets = ours.project_q(ours.quantizer(states["features"])["x"])
    wanted = (expected.projected_states, expected.projected_quantized_states)
    torch.testing.assert_close(
        (ours.final_proj(states["x"]), targets), wanted, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("kind", ["wav2vec2", "hubert"])
@pytest.mark.sampled("hubert")
def test_an_import_is_fine_tuned_under_itself_and_exported(data, clips, kind, tmp_path):
    _, checkpoint = converted(tmp_path, kind, "ForCTC", tokens=TOKENS)
    flags = f"{STEADY} --criterion fused_ctc --loss-terms distill --teacher-path {checkpoint} "
    flags += f"--finetune-from-model {checkpoint} --max-update 2 --lr 1e-3"
    result = train(data / "audio", tmp_path, flags, model=fine_tuning(kind, checkpoint))
    assert result.column("distill_kl")[0] == pytest.approx(0, abs=1e-4)
    trained = tmp_path / "checkpoint_last.pt"
    export_hf(trained, tmp_path / "exported")
    theirs = transcribe_with_transformers(tmp_path / "exported", clips)
    assert theirs == transcripts(trained, clips) != transcripts(checkpoint, clips)


def test_a_missing_mask_embedding_is_named_and_always_drawn_alike(tmp_path, caplog):
    source, first = converted(tmp_path, "wav2vec2", "", mask_time_prob=0)
    torch.manual_seed(5)
    import_hf(str(source), tmp_path / "again")
    weights = (
        torch.load(x, weights_only=False)["model"] for x in (first, tmp_path / "again/model.pt")
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert "no embedding for masked frames" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"add_adapter": True}, "has add_adapter True, and fairseq needs False"),
        ({"layer_norm_eps": 1e-3}, "has layer_norm_eps 0.001"),
        ({"hidden_size": 8}, "from 8 to the same width"),
        ({"tokens": ["<pad>", "<unk>", "|", "A B"]}, "the token 'A B' twice or with a space"),
    ],
)
def test_what_fairseq_cannot_run_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        converted(tmp_path, "wav2vec2", "ForCTC", **settings)
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    ("group", "key", "value"),
    [("model", "blank_weight", 2.0), ("criterion", "post_process", "none")],
)
def test_what_transformers_cannot_run_is_refused(imported_ctc, tmp_path, group, key, value):
    state = torch.load(imported_ctc[1], weights_only=False)
    state["cfg"][group][key] = value
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(InputError, match=f"has {key} {value}, and Hugging Face's model needs"):
        export_hf(tmp_path / "model.pt", tmp_path / "exported")


def test_an_encoder_that_crops_its_frames_is_refused(imported_ctc, tmp_path):
    state = torch.load(imported_ctc[1], weights_only=False)
    state["cfg"]["model"]["w2v_args"]["model"]["crop_seq_to_multiple"] = 2
    torch.save(state, tmp_path / "model.pt")
    with pytest.raises(InputError, match="has crop_seq_to_multiple 2"):
        export_hf(tmp_path / "model.pt", tmp_path / "exported")
