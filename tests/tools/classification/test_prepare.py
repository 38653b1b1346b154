import json

import pytest

from fairseq_ext.cli import main
from fairseq_ext.files import InputError
from fairseq_ext.files.manifest import read_manifest
from fairseq_ext.tools.classification.prepare import prepare
from tests.support.commands import run
from tests.support.tables import labelled_rows, write_csv


def contents(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_the_printed_command_trains(tables, tmp_path, capsys):
    files = f"--train {tables}/train.csv --valid {tables}/valid.csv".split()
    assert main(["prepare", *files, "--output", str(tmp_path / "my data")]) == 0
    command = capsys.readouterr().out.replace("\\\n", " ").removeprefix("fairseq-train")
    trained = run("train", f"{command} --max-update 30 --log-format json --num-workers 0")
    assert max(trained.column("accuracy", "valid")) > 70
    assert (tmp_path / "my data-checkpoints/checkpoint_best.pt").exists()


def test_every_format_gives_the_same_folder(tables, tmp_path):
    for split, count in (("train", 100), ("valid", 37)):
        lines = [
            json.dumps({"text": text, "label": label})
            for text, label in labelled_rows(count, count)
        ]
        (tmp_path / split).write_text("\r\n".join(lines), encoding="utf-16")
    prepare({split: tmp_path / split for split in ("train", "valid")}, tmp_path / "data")
    assert contents(tmp_path / "data") == contents(tables / "data")


def test_labels_stay_text(tmp_path):
    labels = ["007", "7", "NA", "very good", "very%20good", "<unk>", "madeupword0000", "a\nb", "好"]
    table = write_csv(tmp_path / "t.csv", [("<pad> x", label) for label in labels])
    prepare({"train": table, "valid": table}, tmp_path / "data")
    assert read_manifest(tmp_path / "data", "data")["labels"] == labels
    assert len((tmp_path / "data/label/dict.txt").read_text().splitlines()) == len(labels)


@pytest.mark.parametrize(
    ("train", "valid", "options", "message"),
    [
        ("ab", "c", {}, r"valid.csv, line 2: the label 'c' does not occur"),
        (["a", ""], "a", {}, "train.csv, line 3: the label is empty"),
        ("aa", "a", {}, "only the label 'a'"),
        ("ab", "", {}, "valid.csv has no rows"),
        (["1,5"], "1", {"regression": True}, "line 2: a regression label .* got '1,5'"),
    ],
)
def test_bad_tables_leave_nothing_behind(tmp_path, train, valid, options, message):
    splits = {
        split: write_csv(tmp_path / f"{split}.csv", [("x", label) for label in labels])
        for split, labels in (("train", train), ("valid", valid))
    }
    with pytest.raises(InputError, match=message):
        prepare(splits, tmp_path / "data", **options)
    assert set(tmp_path.iterdir()) == set(splits.values())


def test_an_existing_folder_is_not_replaced(tables):
    with pytest.raises(InputError, match="is not empty"):
        prepare({"train": tables / "test.csv"}, tables / "data")
