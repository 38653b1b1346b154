import shutil
import zipfile

import numpy as np
import pytest
import soundfile

from examples.speech.run import transcribe_with_transformers
from fairseq_ext.cli import main
from tests.support.commands import run, train
from tests.support.recognisers import fine_tuning, write_encoder


@pytest.fixture
def transcribe(imported_ctc, tmp_path, capsys):
    """Gives the rows, or None after a refusal, and what was printed."""

    def call(source, *flags, checkpoint=imported_ctc[1]):
        output = tmp_path / "out.tsv"
        words = ["transcribe", checkpoint, "--input", source, "--output", output, *flags]
        failed, printed = main(list(map(str, words))), "".join(capsys.readouterr())
        if failed:
            assert not output.exists() and "Transcribing" not in printed
            return None, printed
        header, *rows = (line.split("\t") for line in output.read_text().splitlines())
        assert header == ["path", "text"] and "Transcribing" in printed
        output.unlink()
        return rows, printed

    return call


def test_a_manifest_gives_its_order_and_validations_wer(transcribe, imported_ctc, data, tmp_path):
    folder, order = tmp_path / "data", [3, 0, 5, 1, 4, 2]
    shutil.copytree(imported_ctc[1].parent, folder)
    names = [f"{number}valid.wav" for number in order]
    expected = transcribe_with_transformers(imported_ctc[0], [data / "audio" / x for x in names])
    rows = [f"{name}\t{8000 + 320 * number}" for name, number in zip(names, order)]
    (folder / "valid.tsv").write_text("\n".join([str(data / "audio"), *rows, ""]))
    # Mostly right, so that a WER of the wrong order would differ.
    words = [text.split() + ["AZ"] * (n < 2) for n, text in enumerate(expected)]
    letters = [" ".join("|".join(line) + "|") for line in words]
    (folder / "valid.ltr").write_text("\n".join([*letters, ""]))

    rows, printed = transcribe(folder / "valid.tsv")
    assert rows == [list(row) for row in zip(names, expected)]
    flags = "--task audio_finetuning --cpu --batch-size 1 --num-workers 0 --log-format json"
    (wer,) = run("validate", f"{folder} --path {imported_ctc[1]} {flags}").column("wer", "valid")[
        -1:
    ]
    assert 0 < wer < 100 and f"wer {wer:.3f} (2 errors" in printed

    text = "\r\n".join(" ".join(line) for line in words) + "\r\n\r\n"
    (tmp_path / "words.txt").write_text(text, encoding="utf-16", newline="")
    assert (
        f"wer {wer:.3f}"
        in transcribe(folder / "valid.tsv", "--references", tmp_path / "words.txt")[1]
    )


def test_a_folder_a_clip_and_a_zip(transcribe, data, tmp_path):
    clip, folder = data / "audio/0test.wav", tmp_path / "clips"
    (folder / "b").mkdir(parents=True)
    soundfile.write(folder / "b/é 1.FLAC", *soundfile.read(clip))
    soundfile.write(folder / "empty.wav", np.zeros(0), 16000)
    shutil.copy(clip, folder / "=a.wav")
    for junk in ("._a.wav", "notes.txt"):
        (folder / junk).write_text("junk")
    ((_, text),), _ = transcribe(clip)
    assert text and transcribe(folder)[0] == [
        ["'=a.wav", text],
        ["b/é 1.FLAC", text],
        ["empty.wav", ""],
    ]

    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(clip, "a.wav")
    name = f"all.zip:{30 + len('a.wav')}:{clip.stat().st_size}"
    (tmp_path / "zipped.tsv").write_text(f"\ufeff{tmp_path}\r\n{name}\t8000\r\n\r\n")
    assert transcribe(tmp_path / "zipped.tsv")[0] == [[name, text]]


def test_every_bad_file_is_named_before_any_work(transcribe, data, tmp_path):
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, 40000)
    for name, samples, rate in [
        ("a.wav", sound[:9000], 16000),
        ("cut.flac", sound[:30000], 16000),
        ("long.wav", sound, 16000),
        ("phone.wav", sound[:9000], 8000),
        ("stereo.wav", sound.reshape(-1, 2), 16000),
    ]:
        soundfile.write(tmp_path / name, samples, rate)
    soundfile.write(tmp_path / "nan.wav", sound[:900] * np.nan, 16000, "FLOAT")
    (tmp_path / "cut.flac").write_bytes((tmp_path / "cut.flac").read_bytes()[:30000])
    (tmp_path / "text.wav").write_text("not audio")
    rows, printed = transcribe(tmp_path, "--max-seconds", 2)
    assert rows is None and "a.wav" not in printed
    for fault in (
        "cut.flac as audio",
        "long.wav lasts 2.5 s, and the limit is 2",
        "nan.wav has samples that are NaN",
        "phone.wav is at 8000 Hz and the model needs 16000",
        "stereo.wav has 2 channels",
        "text.wav as audio",
    ):
        assert fault in printed


@pytest.mark.parametrize(
    ("manifest", "references", "message"),
    [
        ("{audio}\ngone.wav\t9\n", None, "gone.wav: No such file"),
        ("id\taudio\tn_frames\n", None, "line 1: 'id\\taudio\\tn_frames' is not a folder"),
        ("{audio}\n", None, "has no audio files"),
        ("{audio}\n0test.wav\t9\n", "A\nB\n", "has 2 lines for 1 clips"),
        ("{audio}\n0test.wav\t9\n", "\n", "has no words"),
    ],
)
def test_bad_lists_are_refused(transcribe, data, tmp_path, manifest, references, message):
    (tmp_path / "in.tsv").write_text(manifest.format(audio=data / "audio"))
    if references:
        (tmp_path / "in.ltr").write_text(references)
    assert message in transcribe(tmp_path / "in.tsv")[1]


def test_references_in_another_case_get_a_warning(transcribe, data, tmp_path, caplog):
    (tmp_path / "words.txt").write_text("ab, CAB\n")
    transcribe(data / "audio/0test.wav", "--references", tmp_path / "words.txt")
    assert "characters that the model cannot write" in caplog.text and ": , a b." in caplog.text


def test_another_kind_of_checkpoint_is_refused(transcribe, data, teacher, recogniser):
    for checkpoint in (teacher, *(recogniser(x).split()[-1] for x in ("wav2vec", "hubert"))):
        assert "not trained with CTC" in transcribe(data / "audio", checkpoint=checkpoint)[1]


def test_an_input_is_not_overwritten(imported_ctc, data, capsys):
    manifest = str(data / "audio/test.tsv")
    assert main(["transcribe", str(imported_ctc[1]), "--input", manifest, "--output", manifest])
    assert "would overwrite" in capsys.readouterr().err


def test_a_fine_tuned_hubert_needs_its_encoders_file(transcribe, data, tmp_path):
    encoder = write_encoder(data, "hubert", tmp_path / "encoder.pt")
    model, clips = fine_tuning("hubert", encoder), data / "audio/valid.tsv"
    train(data / "audio", tmp_path, "--criterion fused_ctc --max-update 1", model=model)
    checkpoint = tmp_path / "checkpoint_last.pt"
    rows, printed = transcribe(clips, checkpoint=checkpoint)
    assert len(rows) == 6 and "words of" in printed
    encoder.unlink()
    assert f"built from {encoder}, which does not" in transcribe(clips, checkpoint=checkpoint)[1]
