"""`fairseq-ext score`, against fairseq-generate --score-reference and fairseq-validate."""

import csv
import math
import re
import shutil
from functools import cache

import editdistance
import numpy as np
import pytest
import soundfile
import torch

from fairseq_ext.cli import main
from fairseq_ext.tools.scoring import score as command
from tests.support.commands import run, train
from tests.support.models import CMLM, LANGUAGE_MODEL, MASKED_LM
from tests.support.processes import assert_success, launch
from tests.support.translations import LEARN, TASKS

LAST = "checkpoint_last.pt"


def read(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def mean(rows):
    return np.average(column(rows, "nll_loss"), weights=column(rows, "tokens"))


def column(rows, name):
    return [float(row[name]) for row in rows]


@pytest.fixture
def score(tmp_path, capsys):
    """Gives the rows, or None after a refusal, and what was printed."""

    def call(checkpoint, data, split, *flags):
        output = tmp_path / "scores.tsv"
        words = ["score", checkpoint, "--data", data, "--split", split, "--output", output, *flags]
        failed, printed = main(list(map(str, words))), "".join(capsys.readouterr())
        assert bool(failed) == ("error: " in printed)
        return None if failed else read(output), printed

    return call


@pytest.fixture(scope="module")
def trained(translations, tmp_path_factory):
    @cache
    def fit(task):
        (folder, model), out = TASKS[task], tmp_path_factory.mktemp("trained")
        flags = f"{LEARN} --max-update 20 --validate-interval 9 --batch-size-valid 1 --dropout 0.1"
        flags += " --report-by-corpus" * ("--lang-pairs" in model)
        record = train(translations / folder, out, flags, model=model).records("valid")[-1]
        return out / LAST, translations / folder, record

    return fit


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.sampled("translation|round|prefix|speech")
def test_its_mean_is_validations(score, trained, task):
    checkpoint, data, record = trained(task)
    rows, printed = score(checkpoint, data, "valid", *["--max-tokens", 1] * (task == "speech"))
    pairs = {row.get("corpus") for row in rows}
    assert [int(row["line"]) for row in rows] == [*range(1, 14), *range(1, 6 * (len(pairs) - 1))]
    for pair in pairs:
        own = [row for row in rows if row.get("corpus") == pair]
        assert mean(own) == pytest.approx(
            record[f"nll_loss_{pair}" if pair else "nll_loss"], abs=6e-4
        )
    assert f"nll_loss {mean(rows):.3f}" in printed and f"{len(rows)}/{len(rows)}" in printed


def test_each_line_has_score_references_loss_through_shards(score, trained, tmp_path, monkeypatch):
    checkpoint, data, _ = trained("translation")
    data = shutil.copytree(data, tmp_path / "data")
    for path in data.glob("valid.src-tgt.*"):
        shutil.copy(path, data / path.name.replace("valid", "train1"))
    state = torch.load(checkpoint, weights_only=False)
    state["cfg"]["task"].update(upsample_primary=3, num_batch_buckets=2, max_target_positions=10)
    torch.save(state, tmp_path / "upsampled.pt")
    expected = []
    for split in ("train", "valid"):
        flags = f"{data} -s src -t tgt --path {checkpoint} --gen-subset {split} --score-reference"
        found = re.findall(
            r"^H-(\d+)\t(\S+)\t(.*)", run("generate", f"{flags} --cpu").log, re.MULTILINE
        )
        expected += [
            (-float(x), len(y.split()) + 1) for _, x, y in sorted(found, key=lambda x: int(x[0]))
        ]
    monkeypatch.setattr(command, "_CHUNK_LINES", 16)
    rows, printed = score(tmp_path / "upsampled.pt", data, "train", "--max-tokens", 40)
    assert column(rows, "tokens") == [tokens for _, tokens in expected] and len(rows) == 73
    long = [tokens > 10 for _, tokens in expected]
    assert [row["note"] for row in rows] == ["too_long" * x for x in long] and any(long)
    wanted = [math.nan if x else loss for (loss, _), x in zip(expected, long)]
    assert column(rows, "nll_loss") == pytest.approx(wanted, abs=1e-4, nan_ok=True)
    assert f"{sum(long)} too_long" in printed


def test_two_ranks_write_the_same_file_and_weights_for_each_pair(score, trained, tmp_path):
    checkpoint, data, _ = trained("prefix")
    flags = ["--max-tokens", "70", "--drop-ratio", "0.2", "--weights"]
    rows, printed = score(checkpoint, data, "train", *flags, tmp_path / "one.txt")
    words = ["score", str(checkpoint), "--split", "train", "--output", f"{tmp_path}/two.tsv"]
    assert_success(launch(main, [*words, *flags, f"{tmp_path}/two.txt"], ranks=2))
    assert read(tmp_path / "two.tsv") == rows and "21 lines have the weight 0" in printed
    weights, losses = np.loadtxt(tmp_path / "two.txt"), np.array(column(rows, "nll_loss"))
    for pair, dropped in ((slice(60), 12), (slice(60, None), 9)):
        kept = weights[pair] == 1
        assert (~kept).sum() == dropped and losses[pair][kept].max() <= losses[pair][~kept].min()
    flags = f"{LEARN} --sentence-weights {tmp_path}/two.txt --max-update 1 --no-save"
    log = train(data, tmp_path, flags, model=TASKS["prefix"][1]).log
    assert "105 sentence weights with the mean 0.8 " in log


def test_the_suffix_chooses_the_format(score, trained, tmp_path):
    rows, _ = score(*(job := trained("translation")[:2]), "valid")
    words = f"score {job[0]} --data {job[1]} --split valid --output {tmp_path}/scores.csv"
    assert not main(words.split())
    assert "--max-seconds would do nothing" in score(*job, "valid", "--max-seconds", 9)[1]
    with open(tmp_path / "scores.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file)) == rows


def test_half_precision(score, trained):
    full, half = (score(*trained("speech")[:2], "valid", *x)[0] for x in ([], ["--fp16"]))
    assert half != full and column(half, "nll_loss") == pytest.approx(
        column(full, "nll_loss"), abs=0.02
    )


def test_training_clips_are_not_augmented(score, trained, tmp_path):
    checkpoint, data, _ = trained("speech")
    plain, data = score(checkpoint, data, "train")[0], shutil.copytree(data, tmp_path / "data")
    with (data / "config.yaml").open("a") as file:
        file.write(
            "transforms: {_train: [specaugment]}\nspecaugment: {freq_mask_N: 2, freq_mask_F: 4}\n"
        )
    assert score(checkpoint, data, "train")[0] == plain and plain[0]["path"].endswith("train-0.npy")


def test_a_language_model_is_scored_line_by_line(score, data, tmp_path, caplog):
    flags = "--criterion fused_cross_entropy --max-update 2 --tokens-per-sample 12"
    (record,) = train(data / "lm", tmp_path, flags, model=LANGUAGE_MODEL).records("valid")
    rows, _ = score(tmp_path / LAST, data / "lm", "valid")
    assert mean(rows) == pytest.approx(record["loss"], abs=6e-4) and "alone" not in caplog.text
    lines = (data.parent / "valid.src").read_text().splitlines()
    assert column(rows, "tokens") == [len(line.split()) + 1 for line in lines]
    state = torch.load(tmp_path / LAST, weights_only=False)
    state["cfg"]["task"]["sample_break_mode"] = "none"
    torch.save(state, tmp_path / LAST)
    assert score(tmp_path / LAST, data / "lm", "valid")[0] == rows and "alone" in caplog.text


@pytest.mark.parametrize(("kind", "labels"), [("wav2vec", "big"), ("hubert", "ltr")])
def test_a_recogniser_gives_each_clips_loss_and_errors(
    score, data, recogniser, tmp_path, kind, labels
):
    audio, model = shutil.copytree(data / "audio", tmp_path / "audio"), recogniser(kind, labels)
    flags = "--criterion fused_ctc --max-update 1 --batch-size-valid 1 --min-sample-size 8100"
    valid = train(audio, tmp_path, f"{flags} --lr 1e-4", model=model).records("valid")[-1]
    rows, _ = score(tmp_path / LAST, audio, "valid", "--weights", tmp_path / "w.txt")
    assert [row["path"] for row in rows] == [f"{number}valid.wav" for number in range(6)]
    # The first clip is too short for training, and is scored all the same.
    assert mean(rows[1:]) == pytest.approx(valid["loss"], abs=6e-4)
    errors, words = (sum(column(rows[1:], name)) for name in ("word_errors", "words"))
    assert 100 * errors / words == pytest.approx(valid["wer"], abs=6e-4)
    for row, line in zip(rows, (audio / "valid.ltr").read_text().splitlines()):
        wanted = line.replace(" ", "").rstrip("|")
        assert int(row["characters"]) == len(wanted) == int(row["tokens"]) - 1
        assert int(row["character_errors"]) == editdistance.eval(row["text"], wanted)
    train(audio, tmp_path / "again", f"{flags} --sentence-weights {tmp_path}/w.txt", model=model)

    lines = (audio / f"valid.{labels}").read_text().splitlines()
    assert "--max-tokens would do" in score(tmp_path / LAST, audio, "valid", "--max-tokens", 9)[1]
    # Units that the dictionary lacks count as what they are.
    (audio / f"valid.{labels}").write_text("\n".join([*lines[:-1], "<0xC3> <0xA9> TH |"]) + "\n")
    last = score(tmp_path / LAST, audio, "valid")[0][-1]
    assert int(last["character_errors"]) == editdistance.eval(last["text"], "éTH")
    assert last["characters"] == "3"
    (audio / f"valid.{labels}").write_text("\n".join(["A B " * 40, *lines[1:]]) + "\n")
    manifest = (audio / "valid.tsv").read_text().replace(str(data / "audio"), str(audio))
    (audio / "valid.tsv").write_text(manifest.replace("8640", "50"))
    (audio / "1valid.wav").write_text("no sound")
    soundfile.write(audio / "2valid.wav", np.zeros(50), 16000)
    flags = ("--max-seconds", 0.59, "--weights", tmp_path / "w.txt", "--drop-ratio", 0)
    rows, printed = score(tmp_path / LAST, audio, "valid", *flags)
    notes = [row["note"].partition(":")[0] for row in rows]
    assert notes == ["too_short", "unreadable", "too_short", "", "", "too_long"]
    assert "2 too_short, 1 unreadable, 1 too_long" in printed
    kept = [0, 1, 0, 1, 1, 1] if kind == "wav2vec" else [1, 1, 1, 1]
    assert np.loadtxt(tmp_path / "w.txt").tolist() == kept


@pytest.mark.parametrize("task", ["translation", "round-robin", "prefix", "speech"])
def test_a_missing_split_is_named(score, trained, task):
    rows, printed = score(*trained(task)[:2], "dev")
    assert rows is None and re.fullmatch(
        "error: .* has no whole split 'dev' .*--split.*\n", printed
    )


def test_bad_input_leaves_the_old_file(score, trained, tmp_path):
    checkpoint, data, _ = trained("translation")
    data, output = shutil.copytree(data, tmp_path / "data"), tmp_path / "scores.tsv"
    output.write_text("old")
    for path in data.glob("valid.src-tgt.src.*"):
        shutil.copy(path, data / path.name.replace("valid", "test"))
    state = torch.load(checkpoint, weights_only=False)
    state["model"]["decoder.layers.0.fc1.bias"][0] = math.nan
    torch.save(state, tmp_path / "nan.pt")
    for own, words, message in (
        (checkpoint, ["test"], "no targets to score"),
        (checkpoint, ["train,valid"], "give one --split"),
        (checkpoint, ["valid", "--weights", output], "must be different files"),
        (checkpoint, ["valid", "--weights", data / "dict.tgt.txt"], "would overwrite"),
        (checkpoint, ["valid", "--drop-ratio", 0.5], "needs --weights"),
        (checkpoint, ["valid", "--weights", tmp_path / "w", "--drop-ratio", 10], "in [0, 1)"),
        (checkpoint, ["valid", "--max-tokens", 0], "greater than 0"),
        (tmp_path / "nan.pt", ["valid", "--weights", tmp_path / "w"], "gives NaN"),
    ):
        assert message in score(own, data, *words)[1]
    assert output.read_text() == "old" and len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("model", "criterion"), [(MASKED_LM, "masked_lm"), (CMLM, "nat_loss")], ids=["masked", "cmlm"]
)
def test_a_model_with_no_score_for_a_line_is_refused(score, data, tmp_path, model, criterion):
    data = data / "lm" if model == MASKED_LM else data
    train(data, tmp_path, f"--criterion {criterion} --max-update 1", model=model)
    assert "which gives no line a score; give one that" in score(tmp_path / LAST, data, "valid")[1]
