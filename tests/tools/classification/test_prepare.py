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


def test_a_turkish_capital_leaves_no_stray_dot(tmp_path):
    table = write_csv(tmp_path / "t.csv", [("İzmir", "a"), ("izmir", "b")])
    prepare({"train": table, "valid": table}, tmp_path / "data")
    assert (tmp_path / "data/input0/dict.txt").read_text() == "izmir 2\n"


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


@pytest.mark.parametrize(
    ("header", "texts", "message"),
    [
        (["text"], lambda _: [" "], "'text' of .* is empty in every row"),
        (["text_a", "text_b"], lambda _: ["x", ""], "'text_b' of .* is empty in every row"),
        (["text"], lambda number: [f"id{number}"], "no word occurs twice in the column 'text'"),
    ],
)
def test_a_column_with_nothing_to_learn_from_is_refused(tmp_path, header, texts, message):
    rows = [[*texts(number), number % 2] for number in range(1000)]
    table = write_csv(tmp_path / "t.csv", rows, [*header, "label"])
    with pytest.raises(InputError, match=message):
        prepare({"train": table, "valid": table}, tmp_path / "data")
    assert list(tmp_path.iterdir()) == [table]


def test_another_split_may_write_its_labels_otherwise(tmp_path, caplog):
    def prepared(name, labels):
        train = write_csv(tmp_path / "t.csv", [("x", y) for y in ("true", "1", "us", "US")])
        valid = write_csv(tmp_path / "v.csv", [("x", y) for y in labels])
        prepare({"train": train, "valid": valid}, tmp_path / name)
        return contents(tmp_path / name)

    assert prepared("a", ["US", "1.0", "TRUE"]) == prepared("b", ["US", "1", "true"])
    with pytest.raises(InputError, match="'Us' does not occur"):
        prepared("c", ["Us"])
    assert "has the classes 'us' (1) and 'US' (1); if they are one" in caplog.text


@pytest.mark.parametrize("output", ["run-12:30", "12:30/data", "data ", "${x}", "a\nb"])
@pytest.mark.parametrize(
    "command",
    [
        "import-hf gone",
        *(
            f"prepare --train gone --valid gone {x}"
            for x in ("", "--audio-column a", "--target-column a")
        ),
    ],
)
def test_a_folder_that_fairseq_cannot_name_is_refused_first(tmp_path, capsys, command, output):
    assert main([*command.split(), "--output", f"{tmp_path}/{output}"]) == 1
    assert "--output is " in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_an_existing_folder_is_not_replaced(tables):
    with pytest.raises(InputError, match="is not empty"):
        prepare({"train": tables / "test.csv"}, tables / "data")
