"""What is wrong with a job's data is found before its first update."""

import re
import shutil
from contextlib import nullcontext
from functools import partial

import pytest
from fairseq import options, tasks
from fairseq_cli import preprocess

from fairseq_ext.adapters.corpora import check_labels
from tests.support.commands import TRANSFORMER, run, train
from tests.support.models import HUBERT, LANGUAGE_MODEL, MULTILINGUAL, SPEECH, build, parsed

CTC, FUSED = "--criterion fused_ctc", "--criterion fused_cross_entropy"


@pytest.fixture
def copy(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


def edit(path, change):
    path.write_text(change(path.read_text()))


def check(folder, flags, split="train"):
    task = build(folder, flags).task
    task.load_dataset(split)
    check_labels(task, split, training=split == "train")


@pytest.mark.parametrize("kind", ["wav2vec", "hubert"])
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("train.ltr", str.lower, r"lacks 75.00% of the labels of train \(18 of the 24.*: c 41.67%"),
        ("valid.ltr", str.lower, "lacks 75.00% of the labels of valid"),
        ("dict.ltr.txt", lambda x: x.replace("| 1\n", ""), r"become <unk>: \| 25.00%"),
        ("dict.ltr.txt", lambda x: x.replace("C 1\n", ""), "become <unk>: C 41.67%"),
    ],
)
def test_a_recognisers_wrong_dictionary(copy, recogniser, kind, name, change, message):
    edit(copy / "audio" / name, change)
    with pytest.raises(ValueError, match=f"{message}.*wrong dictionary"):
        check(copy, f"{recogniser(kind)} {CTC}", "valid" if "valid" in name else "train")


def test_the_command_refuses_or_counts(copy, recogniser, tmp_path):
    fit = partial(train, copy / "audio", tmp_path, f"{CTC} --max-update 1 --no-save")
    edit(copy / "audio/train.ltr", lambda text: f"É {text}")
    counted = fit(model=recogniser("wav2vec"))
    assert "(1 of the 25 read), which become <unk>: É 4.00%" in counted.log and counted.records()
    edit(copy / "audio/train.ltr", str.lower)
    refused = fit(model=recogniser("wav2vec"), check=False)
    assert "wrong dictionary" in refused.log.splitlines()[-1] and not refused.records()


def test_huberts_clusters_beyond_its_dictionary(copy):
    edit(copy / "audio/dict.km.txt", lambda _: "0 1\n")
    with pytest.raises(ValueError, match="wrong dictionary"):
        check(copy, f"{HUBERT} --criterion fused_hubert")


@pytest.mark.parametrize(("rate", "refused"), [(100, True), (25, True), (52, False)])
def test_huberts_labels_at_another_rate(data, rate, refused):
    message = r"train\.km has 50 labels for each second of audio, but label_rate is"
    with pytest.raises(ValueError, match=message) if refused else nullcontext():
        check(data, f"{HUBERT} --label-rate {rate} --criterion fused_hubert")


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (TRANSFORMER, ["src", "tgt"]),
        *(
            (flags, ["src of src-tgt", "tgt of src-tgt", "src of src-alt", "alt of src-alt"])
            for flags in MULTILINGUAL.values()
        ),
    ],
    ids=["translation", *MULTILINGUAL],
)
def test_each_language_is_named(data, tmp_path, caplog, model, names):
    folder = tmp_path / ("" if model == TRANSFORMER else "multi")
    for target in ("tgt",) if model == TRANSFORMER else ("tgt", "alt"):
        for side, text in (("src", "src"), (target, "tgt")):
            shutil.copy(data.parent / f"train.{text}", tmp_path / f"text.{side}")
        flags = f"-s src -t {target} --trainpref {tmp_path}/text --destdir {tmp_path}/{target}"
        flags += " --joined-dictionary --nwordssrc 24"
        preprocess.main(options.get_preprocessing_parser().parse_args(flags.split()))
        shutil.copytree(tmp_path / target, folder, dirs_exist_ok=True)
    caplog.set_level("INFO")
    flags = f"{model} {FUSED} --max-source-positions 64 --max-target-positions 64"
    task = tasks.setup_task(parsed(tmp_path, flags))
    task.load_dataset("train")
    check_labels(task, "train", training=True)
    assert re.findall(r"of the labels of train in (.*?) \(", caplog.text) == names


def test_speech_to_text_with_a_cut_vocabulary_and_a_wrong_one(copy, caplog):
    caplog.set_level("INFO")
    edit(copy / "speech/dict.txt", lambda text: "".join(text.splitlines(keepends=True)[:4]))
    check(copy, f"{SPEECH} {FUSED}")
    assert "which become <unk>: w" in caplog.text
    edit(copy / "speech/dict.txt", str.upper)
    with pytest.raises(ValueError, match=r"lacks 100\.00% of the labels"):
        check(copy, f"{SPEECH} {FUSED}")


@pytest.mark.parametrize("model", [TRANSFORMER, LANGUAGE_MODEL], ids=["pairs", "language model"])
def test_binarised_text(data, tmp_path, caplog, model):
    def binarise(flags):
        text, folder = data.parent, tmp_path / str(len(list(tmp_path.iterdir())))
        if model == TRANSFORMER:
            flags += f" -s src -t tgt --trainpref {text}/train --destdir {folder}"
        else:
            flags += f" --only-source --trainpref {text}/train.src --destdir {folder}/lm"
        preprocess.main(options.get_preprocessing_parser().parse_args(flags.split()))
        return folder

    caplog.set_level("INFO")
    check(binarise("--nwordssrc 6 --nwordstgt 6"), f"{model} {FUSED}")
    assert "units that fairseq-preprocess replaced" in caplog.text
    (tmp_path / "upper.txt").write_text((data / "dict.src.txt").read_text().upper())
    with pytest.raises(ValueError, match=r"lacks 100\.00%"):
        check(binarise(f"--srcdict {tmp_path}/upper.txt"), f"{model} {FUSED}")
    whole = binarise("")
    for path in whole.rglob("dict*txt"):
        edit(path, lambda text: "".join(text.splitlines(keepends=True)[:20]))
    with pytest.raises(ValueError, match="numbers beyond the dictionary's end"):
        check(whole, f"{model} {FUSED}")


@pytest.mark.parametrize("kind", ["wav2vec", "hubert"])
@pytest.mark.sampled("hubert")
def test_a_validation_clip_that_fits_no_batch(copy, recogniser, tmp_path, kind):
    edit(copy / "audio/valid.tsv", lambda text: text.replace("8640", "30000"))
    flags = f"{CTC} --max-tokens 20000 --max-update 1"
    refused = train(copy / "audio", tmp_path, flags, model=recogniser(kind), check=False)
    assert "2valid.wav of valid has a length of 30000" in refused.log.splitlines()[-1]
    assert not refused.records()


def test_under_hydra_the_cause_is_the_last_line(copy, recogniser, tmp_path):
    edit(copy / "audio/valid.tsv", lambda text: text.replace("8640", "30000"))
    flags = (
        f"--config-name fused_ctc task.data={copy}/audio "
        f"model.w2v_path={recogniser('wav2vec').split()[-1]} dataset.max_tokens=20000 "
        f"checkpoint.save_dir={tmp_path} optimization.max_update=2 common.cpu=true"
    )
    # Hydra 1.3 ends every traceback with this advice of its own.
    advice = "Set the environment variable HYDRA_FULL_ERROR=1 for a complete stack trace.\n"
    last = run("hydra-train", flags, check=False).log.removesuffix(advice).strip().splitlines()[-1]
    assert "2valid.wav" in last
    assert run("hydra-train", f"{flags} {last.partition('(')[2].partition(')')[0]}").weights
