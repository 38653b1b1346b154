import pytest
import torch
import transformers
from fairseq.models.bart import BARTModel
from fairseq.models.roberta import RobertaModel

from fairseq_ext import predict
from fairseq_ext.files import InputError
from fairseq_ext.tools.classification.classifier import Classifier
from fairseq_ext.tools.classification.prepare import prepare
from fairseq_ext.tools.classification.tokenisers import hugging_face_tokeniser
from fairseq_ext.tools.conversion.import_hf import import_hf
from tests.support.commands import run
from tests.support.hugging_face import TEXTS, save_tiny
from tests.support.tables import write_csv


@pytest.fixture
def folders(pretrained):
    return pretrained("roberta")


def test_ids_hidden_states_and_logits_equal_hugging_faces(folders):
    source, imported = folders
    ours = RobertaModel.from_pretrained(str(imported)).eval()
    theirs = transformers.RobertaForMaskedLM.from_pretrained(source).eval()
    tokeniser = transformers.AutoTokenizer.from_pretrained(source)
    assert [ours.encode(text).tolist() for text in TEXTS] == tokeniser(TEXTS).input_ids
    batch = tokeniser(TEXTS, padding=True, return_tensors="pt")
    expected, live = theirs(**batch, output_hidden_states=True), batch.attention_mask.bool()
    torch.testing.assert_close(
        ours.extract_features(batch.input_ids)[live], expected.hidden_states[-1][live]
    )
    torch.testing.assert_close(ours.model(batch.input_ids)[0][live], expected.logits[live])


def test_prepare_fine_tune_and_predict(folders, tmp_path):
    source, imported = folders
    rows = [(text, TEXTS[0], label) for text, label in zip(TEXTS, "aab")]
    table = write_csv(tmp_path / "t.csv", rows, ("text_a", "text_b", "label"))
    _, command = prepare({"train": table, "valid": table}, tmp_path / "data", pretrained=imported)
    command = command.replace("\\\n", " ").removeprefix("fairseq-train")
    trained = run("train", f"{command} --max-update 2 --num-workers 0")
    name = "encoder.sentence_encoder.layers.1.fc1.weight"
    start = torch.load(imported / "model.pt", weights_only=False)["model"][name]
    assert 0 < (trained.weights[name] - start).abs().max() < 1e-3
    checkpoint = tmp_path / "data-checkpoints/checkpoint_last.pt"
    assert predict(checkpoint, table, tmp_path / "out").rows == 3
    classifier = Classifier(checkpoint, None, None, torch.device("cpu"))
    expected = transformers.AutoTokenizer.from_pretrained(source)(TEXTS, [TEXTS[0]] * 3).input_ids
    assert classifier.encode([row[:2] for row in rows]) == expected
    assert 1 not in classifier.encode([("<pad>", "")])[0]
    with pytest.raises(InputError, match="has no classification head"):
        predict(imported / "model.pt", table, tmp_path / "out")


def test_other_models_are_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    for name, message in (("bert", "is a bert model"), ("absent", "cannot load")):
        with pytest.raises(InputError, match=message):
            import_hf(str(tmp_path / name), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["bert"]


def test_xlm_r_gives_hugging_faces_ids_and_logits(pretrained):
    source, imported = pretrained("xlm-roberta")
    ours = RobertaModel.from_pretrained(str(imported), bpe=None).eval()
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(source).eval()
    tokeniser = transformers.AutoTokenizer.from_pretrained(source)
    dictionary, batch = (
        ours.task.source_dictionary,
        tokeniser(TEXTS, padding=True, return_tensors="pt"),
    )
    assert dictionary.symbols == tokeniser.convert_ids_to_tokens(range(len(tokeniser)))
    ids = hugging_face_tokeniser(imported, len(dictionary))(TEXTS)
    assert [[0, *row, 2] for row in ids] == tokeniser(TEXTS).input_ids
    live = batch.attention_mask.bool()
    torch.testing.assert_close(ours.model(batch.input_ids)[0][live], theirs(**batch).logits[live])


@pytest.mark.parametrize("kind", ["bart", "scaled-bart"])
def test_bart_gives_hugging_faces_logits_and_greedy_output(pretrained, kind):
    source, imported = pretrained(kind)
    ours = BARTModel.from_pretrained(str(imported)).eval()
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(source).eval()
    tokeniser = transformers.AutoTokenizer.from_pretrained(source)
    for text in TEXTS:
        ids = ours.encode(text)[None]
        assert ids.tolist() == tokeniser([text]).input_ids
        torch.testing.assert_close(ours.model(ids, None, ids.roll(1))[0], theirs(ids).logits)
        ((best, *_),) = ours.generate([ids[0]], beam=1, max_len_a=0, max_len_b=6)
        greedy = theirs.generate(ids, max_length=8, forced_bos_token_id=0, suppress_tokens=[1])
        assert best["tokens"].tolist() == greedy[0, 1:].tolist()


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("roberta", {"hidden_act": "silu"}, "has hidden_act silu; fairseq has gelu"),
        ("roberta", {"is_decoder": True}, "has is_decoder True"),
        ("roberta", {"layer_norm_eps": 0.3}, "has layer_norm_eps 0.3 .* changes the logits by"),
        ("bart", {"activation_function": "silu"}, "has activation_function silu"),
        ("bart", {"tie_word_embeddings": False}, "has tie_word_embeddings False"),
        ("bart", {"decoder_start_token_id": 0}, "has decoder_start_token_id 0"),
        ("bart", {"bias": 1}, "has a final_logits_bias"),
    ],
)
def test_a_setting_that_fairseq_lacks_is_refused_by_name(tmp_path, kind, settings, message):
    with pytest.raises(InputError, match=message):
        import_hf(str(save_tiny(kind, tmp_path / "hf", **settings)), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_setting_that_fairseq_runs_otherwise_is_warned_of_by_name(tmp_path, caplog):
    source = save_tiny("roberta", tmp_path / "hf", hidden_act="relu", layer_norm_eps=1e-12)
    import_hf(str(source), tmp_path / "out")
    assert "has hidden_act relu" in caplog.text


def test_settings_that_hardly_matter_are_measured_and_pass(tmp_path, caplog):
    source = save_tiny("roberta", tmp_path / "hf", hidden_act="gelu_new", layer_norm_eps=1e-12)
    import_hf(str(source), tmp_path / "out")
    assert not [record for record in caplog.records if record.name.startswith("fairseq_ext")]
