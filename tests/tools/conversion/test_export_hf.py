import json
import shutil
from argparse import Namespace

import pytest
import torch
import transformers
from fairseq.models.bart import BARTModel

from fairseq_ext import predict
from fairseq_ext.cli import main
from fairseq_ext.files import InputError
from fairseq_ext.tools.classification.prepare import prepare
from fairseq_ext.tools.conversion.export_hf import export_hf
from fairseq_ext.tools.conversion.families import ROBERTA
from fairseq_ext.tools.conversion.import_hf import import_hf
from tests.support.commands import run, train
from tests.support.hugging_face import TEXTS, save_tiny
from tests.support.models import MASKED_LM
from tests.support.tables import write_csv

# As people type them: `prepare` cleans the second and the third.
RAW = [*TEXTS, "\nWhere\xa0is my\r\ncard? ", "nai\u0308ve", "a <pad> ΟΔΟΣ ½ x_y² हिन्दी İ ไทย", ""]
LABELS = ["très bien", "=007", "no"]


@pytest.mark.parametrize("kind", ["roberta", "xlm-roberta", "bart", "scaled-bart"])
def test_import_then_export_gives_the_first_model(pretrained, tmp_path, kind):
    source, imported = pretrained(kind)
    assert main(["export-hf", str(imported / "model.pt"), "--output", str(tmp_path)]) == 0
    assert (tmp_path / "model.safetensors").exists()
    results = []
    for folder in (source, tmp_path):
        model = transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
        tokeniser = transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokeniser(TEXTS, ["a"] * 3, padding=True, return_tensors="pt")
        live = batch.attention_mask.bool()
        results.append((batch.input_ids, model(**batch).logits[live]))
        assert model.config.model_type == kind.removeprefix("scaled-")
    torch.testing.assert_close(*results)


def fine_tune(folder, rows, header, flags="", **options):
    table = write_csv(folder / "t.csv", rows, header)
    _, command = prepare({"train": table, "valid": table}, folder / "data", **options)
    command = command.replace("\\\n", " ").removeprefix("fairseq-train")
    run("train", f"{command} --max-update 3 --warmup-updates 0 --lr 0.01 --num-workers 0 {flags}")
    checkpoint = folder / "data-checkpoints/checkpoint_last.pt"
    predict(checkpoint, table, folder / "out.jsonl", output_logits=True)
    export_hf(checkpoint, folder / "exported")
    return [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("kind", "texts", "flags"),
    [
        ("roberta", 1, "--spectral-norm-classification-head"),
        ("xlm-roberta", 2, ""),
        ("bart", 2, "--spectral-norm-classification-head"),
        (None, 1, ""),
    ],
)
def test_the_pipeline_agrees_with_predict(pretrained, tmp_path, kind, texts, flags):
    rows = [(*(text, "a")[:texts], LABELS[n % 3]) for n, text in enumerate(RAW)]
    header = (*("text_a", "text_b")[:texts], "label")
    ours = fine_tune(tmp_path, rows, header, flags, pretrained=kind and pretrained(kind)[1])
    classify = transformers.pipeline("text-classification", str(tmp_path / "exported"))
    inputs = RAW if texts == 1 else [{"text": text, "text_pair": "a"} for text in RAW]
    assert [row["label"] for row in classify(inputs)] == [row["label"] for row in ours]
    for row, scores in zip(ours, classify(inputs, top_k=None, function_to_apply="none")):
        logits = {score["label"]: score["score"] for score in scores}
        assert [logits[label] for label in LABELS] == pytest.approx(row["logits"], abs=1e-5)


def test_a_regression_model_gives_its_numbers(tmp_path):
    rows = list(zip(TEXTS, (0.5, 2, -1)))
    ours = fine_tune(tmp_path, rows, ("text", "label"), regression=True)
    theirs = transformers.pipeline("text-classification", str(tmp_path / "exported"))(TEXTS)
    assert [row["score"] for row in theirs] == pytest.approx(
        [x["logits"][0] for x in ours], abs=1e-5
    )
    shutil.move(tmp_path / "data", tmp_path / "moved")
    checkpoint = tmp_path / "data-checkpoints/checkpoint_last.pt"
    with pytest.raises(InputError, match=r"does not exist; .* --data"):
        export_hf(checkpoint, tmp_path / "again")
    export_hf(checkpoint, tmp_path / "again", data=tmp_path / "moved")


def test_what_cannot_be_exported_is_named(data, teacher, tmp_path):
    with pytest.raises(InputError, match="is a LSTMModel; only RoBERTa"):
        export_hf(teacher, tmp_path / "out")
    for name, flags, message in [
        ("pre", "--encoder-normalize-before", "has encoder_normalize_before True"),
        ("tanh", "--activation-fn tanh", "has activation_fn tanh"),
        ("plain", "", "records no tokeniser"),
    ]:
        flags += " --criterion masked_lm --max-update 1"
        train(data / "lm", tmp_path / name, flags, model=MASKED_LM)
        with pytest.raises(InputError, match=message):
            export_hf(tmp_path / name / "checkpoint_last.pt", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        ("roberta", ("hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout")),
        ("bart", ("dropout", "attention_dropout", "activation_dropout", "decoder_layerdrop")),
    ],
)
def test_dropout_rates_go_there_and_back(tmp_path, kind, rates):
    rates = dict(zip(rates, (0.25, 0.0, 0.375, 0.5)))
    import_hf(str(save_tiny(kind, tmp_path / "hf", **rates)), tmp_path / "in")
    flags = json.loads((tmp_path / "in/fairseq_ext.json").read_text())["architecture"]
    assert "--dropout 0.25 --attention-dropout 0.0" in " ".join(flags)
    export_hf(tmp_path / "in/model.pt", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text()).items() >= rates.items()


def test_a_warning_does_not_skip_the_trial(tmp_path, monkeypatch):
    source = save_tiny("roberta", tmp_path / "hf", hidden_act="relu", layer_norm_eps=1e-12)
    import_hf(str(source), tmp_path / "in")
    export_hf(tmp_path / "in/model.pt", tmp_path / "out")
    monkeypatch.delitem(ROBERTA.language_head, "lm_head.dense")
    with pytest.raises(InputError, match="on a trial text"):
        import_hf(str(source), tmp_path / "again")
    with pytest.raises(InputError, match="on a trial text"):
        export_hf(tmp_path / "in/model.pt", tmp_path / "again")


def test_an_exported_bart_searches_as_fairseq_does(tmp_path):
    source = save_tiny("bart", tmp_path / "hf")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(source)
    # It learns to repeat the source's word, and may stop at any step, so that hypotheses end early.
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        words, lengths = torch.randint(4, 8, (32, 1)), torch.randint(2, 14, (32, 1))
        place = torch.arange(15)
        labels = torch.where(place < lengths, words, torch.where(place == lengths, 2, -100))
        model(words, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(source)
    import_hf(str(source), tmp_path / "imported")
    export_hf(tmp_path / "imported/model.pt", tmp_path / "exported")
    ours = BARTModel.from_pretrained(str(tmp_path / "imported")).eval()
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "exported")
    texts = torch.arange(4, 8)[:, None]
    search = ours.task.build_generator(ours.models, Namespace(beam=5, max_len_b=62))
    batches = ({"src_tokens": text[None], "src_lengths": torch.tensor([1])} for text in texts)
    expected = [search({"net_input": batch})[0][0]["tokens"].tolist() for batch in batches]

    def generated(**options):
        # This model would not write <s> itself, and only fairseq scores a forced token.
        options.update(forced_bos_token_id=None, min_length=2, suppress_tokens=[1])
        return [theirs.generate(text[None], **options)[0, 1:].tolist() for text in texts]

    assert generated() == expected != generated(early_stopping=False)


def test_a_language_model_head_that_would_be_wrong_is_left_out(tmp_path):
    import_hf(str(save_tiny("roberta", tmp_path / "hf", hidden_act="relu")), tmp_path / "in")
    export_hf(tmp_path / "in/model.pt", tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["architectures"] == ["RobertaModel"]
