import csv
import importlib
import json
import shutil
from functools import partial

import pytest
import torch
from fairseq import checkpoint_utils

from fairseq_ext import predict
from fairseq_ext.adapters.model import Trained
from fairseq_ext.cli import main
from fairseq_ext.tools.classification.classifier import Classifier
from fairseq_ext.tools.classification.predict import _chunks
from fairseq_ext.tools.classification.prepare import prepare
from fairseq_ext.tools.conversion.export_tokeniser import find_backend
from fairseq_ext.tools.files.columns import Columns
from fairseq_ext.tools.files.table import Table
from tests.support.commands import DECODER, NO_CASE, execute, run, train
from tests.support.pool import on_ranks
from tests.support.tables import CLASSIFIER, LABELS, labelled_rows, train_classifier, write_csv

pytestmark = pytest.mark.slow
ROWS = labelled_rows(37, 37)


@pytest.fixture(scope="module")
def checkpoint(tables, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    train_classifier(tables / "data", folder, "--optimizer adam --lr 0.01 --max-epoch 6")
    return folder / "checkpoint_last.pt"


def read_tsv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def column(path, name):
    return torch.tensor([[float(x) for x in row[name].split(" ")] for row in read_tsv(path)])


def row_by_row(checkpoint):
    """The logits of the binarised validation set, through fairseq's own data set."""
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(checkpoint)])
    dataset = task.load_dataset("valid")
    inputs = (dataset.collater([dataset[index]])["net_input"] for index in range(len(dataset)))
    head = "sentence_classification_head"
    return torch.cat([model.eval()(**x, classification_head_name=head)[0] for x in inputs]).detach()


@pytest.fixture(scope="module")
def turkish(tmp_path_factory):
    folder = tmp_path_factory.mktemp("turkish")
    table = write_csv(folder / "t.csv", [("izmir", label) for label in LABELS])
    prepare({"train": table, "valid": table}, folder / "data")
    train_classifier(folder / "data", folder, "--optimizer sgd --lr 0.01 --max-update 1")
    return folder


@pytest.mark.parametrize("rule", ["words", "words-2"])
def test_a_folder_keeps_the_rule_that_made_its_words(turkish, tmp_path, rule):
    checkpoint, data = turkish / "checkpoint_last.pt", tmp_path / "data"
    shutil.copytree(turkish / "data", data)
    manifest = {**json.loads((data / "fairseq_ext.json").read_text()), "tokeniser": rule}
    (data / "fairseq_ext.json").write_text(json.dumps(manifest))
    (tokens,) = Classifier(checkpoint, data, None, torch.device("cpu")).encode([["İzmir"]])
    exported = find_backend(Trained(checkpoint, data), manifest, None)
    wanted = exported.token_to_id("<unk>" if rule == "words" else "izmir")
    assert tokens[-2:-1] == exported.encode("İzmir").ids == [wanted]


def test_the_command(checkpoint, tables, tmp_path, capsys):
    output = tmp_path / "out.tsv"
    flags = (
        f"--input {tables}/valid.csv --output {output} --output_logits --output-prob "
        "--max-tokens 50"
    )
    assert main(f"predict {checkpoint} {flags}".split()) == 0
    expected = row_by_row(checkpoint)
    assert output.read_text().startswith("label\tlogits\tprob\n")
    torch.testing.assert_close(column(output, "logits"), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(column(output, "prob"), expected.softmax(-1), atol=1e-5, rtol=0)
    labels = [row["label"] for row in read_tsv(output)]
    assert labels == [LABELS[index] for index in expected.argmax(-1)]
    accuracy = 100 * sum(a == b for a, (_, b) in zip(labels, ROWS)) / len(ROWS)
    printed, long = capsys.readouterr().out, sum(len(text.split()) > 24 for text, _ in ROWS)
    assert accuracy > 60 and f"accuracy {accuracy:.4f}" in printed
    assert f"{long} truncated" in printed and '["1", "0", "very good"]' in printed


def test_plain_text_in_and_json_lines_out(checkpoint, tmp_path):
    (tmp_path / "in.txt").write_text("clue1 w1\n\nclue0 w1\n")
    summary = predict(checkpoint, tmp_path / "in.txt", tmp_path / "out.jsonl", output_prob=True)
    first, _, third = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (first["label"], third["label"], sum(first["prob"])) == ("0", "1", pytest.approx(1))
    assert (summary.rows, summary.empty, summary.metrics) == (3, 1, {})


def test_a_csv_lines_up_with_the_sheet(checkpoint, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,clue1 w1\n,\n3,clue0 w1\n4,clue1 w1\n")
    summary = predict(checkpoint, tmp_path / "in.csv", tmp_path / "out.csv", output_prob=True)
    first, _, *rest = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [row["label"] for row in (first, *rest)] == ["0", "1", "0"]
    assert (summary.rows, summary.empty) == (4, 1)


def test_labels_written_otherwise(checkpoint, tmp_path, caplog):
    def metrics(label, **flags):
        table = write_csv(tmp_path / "t.csv", [(text, label(name)) for text, name in ROWS])
        return predict(checkpoint, table, tmp_path / "out", **flags).metrics

    assert metrics(lambda x: f"{x}.0" if x.isdigit() else x.upper()) == metrics(str)
    assert not caplog.text
    assert metrics("class {}".format) == {} and "gives no metrics" in caplog.text
    with pytest.raises(ValueError, match="line 2: neither 'class "):
        metrics("class {}".format, label_column="label")


def predict_in_small_chunks(*paths):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(importlib.import_module(predict.__module__), "_CHUNK_ROWS", 4)
        return predict(*paths, output_logits=True)


@pytest.mark.sampled(NO_CASE)
def test_ranks_lose_and_double_nothing(checkpoint, tables, tmp_path):
    table = tables / "valid.csv"
    alone = predict(checkpoint, table, tmp_path / "one", output_logits=True)
    # The last chunk has one row, so two ranks get none.
    assert (
        on_ranks(3, predict_in_small_chunks, checkpoint, table, tmp_path / "three") == [alone] * 3
    )
    printed = execute(
        "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python fairseq-ext "
        f"predict {checkpoint} --input {table} --output {tmp_path}/two --output-logits"
    ).stdout
    assert printed.count("Wrote 37 rows") == 1
    for name in ("two", "three"):
        torch.testing.assert_close(
            column(tmp_path / name, "logits"), column(tmp_path / "one", "logits")
        )


@pytest.mark.parametrize("model", ["", f"--arch bart_base {DECODER} --add-prev-output-tokens"])
def test_a_checkpoint_from_stock_fairseq_alone(tmp_path, model):
    rows = [(" ".join(text.split()[:9]), label.replace(" ", "_")) for text, label in ROWS]
    for index, part in enumerate(("input0", "label")):
        raw = tmp_path / f"raw.{part}"
        raw.write_text("".join(f"{row[index]}\n" for row in rows))
        run(
            "preprocess",
            f"--only-source --trainpref {raw} --validpref {raw} --destdir {tmp_path}/data/{part}",
        )
    flags = f"--criterion sentence_prediction --num-classes 3 --max-epoch 3 {model}"
    trained = train(tmp_path / "data", tmp_path, flags, model=CLASSIFIER, user_dir=None)
    path, table = tmp_path / "checkpoint_last.pt", write_csv(tmp_path / "t.csv", rows)
    summary = predict(path, table, tmp_path / "out", output_logits=True)
    torch.testing.assert_close(
        column(tmp_path / "out", "logits"), row_by_row(path), atol=1e-5, rtol=0
    )
    assert summary.metrics["accuracy"] == pytest.approx(
        trained.column("accuracy", "valid")[-1], abs=0.05
    )
    assert (
        predict(
            path, write_csv(table, [("w1 " * 99, "1"), ("w1", "1")]), tmp_path / "out"
        ).truncated
        == 1
    )


def test_moved_and_wrong_data_folders(checkpoint, tables, tmp_path):
    table, moved = tables / "test.csv", shutil.copytree(tables / "data", tmp_path / "moved")
    assert predict(checkpoint, table, tmp_path / "out", data=moved).rows == 9
    with pytest.raises(ValueError, match=r"does not exist; .* with --data"):
        predict(checkpoint, table, tmp_path / "out", data=tmp_path)
    renamed = write_csv(
        tmp_path / "t.csv", [(text, label + "!") for text, label in labelled_rows(100, 100)]
    )
    prepare({"train": renamed}, tmp_path / "other")
    with pytest.raises(ValueError, match="has other words or labels"):
        predict(checkpoint, table, tmp_path / "out", data=tmp_path / "other")


def test_a_checkpoint_without_a_head_is_refused(checkpoint, tables, tmp_path, capsys):
    state = torch.load(checkpoint, weights_only=False)
    state["model"] = {k: v for k, v in state["model"].items() if "classification_heads" not in k}
    torch.save(state, tmp_path / "bare.pt")
    assert (
        main(f"predict {tmp_path}/bare.pt --input {tables}/test.csv --output {tmp_path}/o".split())
        == 1
    )
    assert "has no classification head" in capsys.readouterr().err


def test_a_failed_run_keeps_the_earlier_output(checkpoint, tmp_path):
    table, output = tmp_path / "in.csv", tmp_path / "out.tsv"
    table.write_text("text,label\n" + "w1,1\n" * 3000 + '"broken,1\n')
    output.write_text("earlier")
    with pytest.raises(ValueError, match="line 3002"):
        predict(checkpoint, table, output)
    with pytest.raises(ValueError, match="would overwrite"):
        predict(checkpoint, output, output)
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("earlier", 2)


def test_a_column_that_is_not_the_label(tmp_path, caplog):
    rows = [(f"w{n}", n / 10) for n in range(8)]
    table = write_csv(tmp_path / "t.csv", rows, ("text", "rating"))
    prepare(
        {"train": table, "valid": table}, tmp_path / "data", label_column="rating", regression=True
    )
    train_classifier(
        tmp_path / "data", tmp_path, "--regression-target --num-classes 1 --max-update 1"
    )
    score = partial(predict, tmp_path / "checkpoint_last.pt", output=tmp_path / "out.tsv")
    other = write_csv(tmp_path / "new.csv", [("w1", "3"), ("w2", "books")], ("text", "category"))
    summary = score(other)
    assert (summary.rows, summary.metrics) == (
        2,
        {},
    ) and "'category' gives no metrics" in caplog.text
    with pytest.raises(ValueError, match="line 3: a regression label must be"):
        score(other, label_column="category")
    assert score(table).metrics and not score(table, no_labels=True).metrics
    numbered = score(table, no_header=True, text_columns=["1"])
    assert (numbered.rows, numbered.metrics) == (9, {})


def test_many_labels_make_smaller_chunks(tables):
    table = Table(tables / "train.csv", Columns())
    assert [len(chunk) for chunk in _chunks(table, 3, 1)] == [100]
    assert max(map(len, _chunks(table, 100_000, 1))) * 100_000 * 4 < 36e6
