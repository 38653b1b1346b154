import shutil
import zipfile
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from fairseq.checkpoint_utils import load_model_ensemble
from fairseq.data import Dictionary
from hypothesis import given
from hypothesis import strategies as st

from examples.speech.run import transcribe_with_transformers
from fairseq_ext.cli import main
from fairseq_ext.compat.older import ctc_task
from fairseq_ext.files.text import TextFile
from fairseq_ext.tools.conversion.import_hf import import_hf
from fairseq_ext.tools.transcription.recogniser import windows
from fairseq_ext.tools.transcription.references import read_references
from tests.support.commands import run, train
from tests.support.hugging_face import save_tiny_speech
from tests.support.recognisers import fine_tuning, write_encoder


@pytest.fixture
def transcribe(imported_ctc, tmp_path, capsys):
    """Gives the rows, or None after a refusal, and what was printed."""

    def call(source, *flags, checkpoint=imported_ctc[1]):
        output = tmp_path / "out.tsv"
        words = ["transcribe", checkpoint, "--input", source, "--output", output, *flags]
        failed, printed = main(list(map(str, words))), "".join(capsys.readouterr())
        assert bool(failed) == ("error: " in printed)
        if not output.exists():
            assert failed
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
    flags = f"--task {ctc_task()} --cpu --batch-size 1 --num-workers 0 --log-format json"
    (wer,) = run("validate", f"{folder} --path {imported_ctc[1]} {flags}").column("wer", "valid")[
        -1:
    ]
    assert 0 < wer < 100 and f"wer {wer:.3f} (2 errors" in printed
    length = sum(len(" ".join(line)) for line in words)
    assert f"cer {600 / length:.3f} (6 errors in the {length} characters" in printed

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


def test_a_bad_file_is_named_and_stops_no_other(transcribe, tmp_path):
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, 30000)
    (tmp_path / "in").mkdir()
    for name in ("good.wav", "good.au", "good", "../outside/good.flac", "cut.flac"):
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        soundfile.write(tmp_path / "in" / name, sound, 16000, format=None if "." in name else "WAV")
    folder = tmp_path / "in"
    (folder / "linked").symlink_to(tmp_path / "outside")
    (folder / "loop").symlink_to(folder)
    (folder / "gone.wav").symlink_to(tmp_path / "gone")
    soundfile.write(folder / "nan.wav", sound[:900] * np.nan, 16000, "FLOAT")
    (folder / "cut.flac").write_bytes((folder / "cut.flac").read_bytes()[:30000])
    for name in ("text.wav", "film.mp4", "talk.webm"):
        (folder / name).write_text("not audio")
    rows, printed = transcribe(folder)
    assert [name for name, text in rows if text] == [
        "cut.flac",
        "good",
        "good.au",
        "good.wav",
        "linked/good.flac",
    ]
    assert "Wrote 5 transcripts" in printed and "for 10 clips" in printed
    assert "cut.flac seems to be cut short" in printed
    for name in ("text.wav", "film.mp4", "talk.webm"):
        assert f"{name} as audio" in printed
    assert "nan.wav has samples that are NaN" in printed and "gone.wav: No such file" in printed


@pytest.mark.parametrize("suffix", ["ogg", "mp3"])
def test_a_file_that_is_cut_short_is_named(transcribe, tmp_path, suffix):
    clip, sound = tmp_path / f"a.{suffix}", np.random.default_rng(0).uniform(-0.5, 0.5, 90000)
    soundfile.write(clip, sound, 16000)
    (tmp_path / "in.tsv").write_text(f"{tmp_path}\n{clip.name}\t90000\n")
    assert "error" not in transcribe(tmp_path / "in.tsv")[1] + transcribe(clip)[1]
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    rows, printed = transcribe(tmp_path / "in.tsv")
    assert rows is None and "the manifest gives it 90000" in printed
    assert f"{clip.name} seems to be cut short" in transcribe(clip)[1]


@given(st.integers(0, 3000), st.integers(1, 700), st.integers(60, 300), st.integers(0, 300))
def test_windows_hold_each_frame_once_and_are_bounded(length, block, size, spare):
    samples = np.arange(length, dtype=np.float32)
    blocks = (samples[start : start + block] for start in range(0, length, block))
    found = list(windows(blocks, size + spare, size, hop=7))
    assert [x for w in found for x in w.samples[::7][w.start : w.stop]] == list(samples[::7])
    assert max(len(w.samples) for w in found) <= (size if length > size + spare else length)
    assert sum(len(w.samples) for w in found) <= 2 * length


def test_windows_give_a_local_model_its_whole_transcript(transcribe, tmp_path):
    how = {"feat_extract_norm": "layer", "num_hidden_layers": 1}
    source = save_tiny_speech("wav2vec2", "ForCTC", tmp_path / "hf", attends=False, **how)
    import_hf(str(source), tmp_path / "in")
    checkpoint = tmp_path / "in/model.pt"
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, 200_000)
    soundfile.write(clip := tmp_path / "long.wav", sound, 16000)
    (whole,), (joined,) = (
        transcribe(clip, *flags, checkpoint=checkpoint)[0] for flags in ([], ["--max-seconds", 1])
    )
    assert joined == whole and len(whole[1]) > 100


def test_numbered_clips_meet_their_references(transcribe, data, tmp_path):
    (folder := tmp_path / "clips").mkdir()
    clips = sorted(data.glob("audio/*.wav"))[:12]
    for number, clip in enumerate(clips, 1):
        shutil.copy(clip, folder / f"clip{number}.wav")
    rows, _ = transcribe(folder)
    assert [name for name, _ in rows] == [f"clip{number}.wav" for number in range(1, 13)]
    (tmp_path / "words.txt").write_text("".join(f"{text.lower()}.\n" for _, text in rows))
    assert "wer 0.000" in transcribe(folder, "--references", tmp_path / "words.txt")[1]


def test_absolute_paths_need_no_root(transcribe, data, tmp_path):
    (tmp_path / "in.tsv").write_text(f"{tmp_path}/gone\n{data}/audio/0test.wav\t8000\n")
    assert transcribe(tmp_path / "in.tsv")[0][0][1]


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


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [("a.txt", "A B C", 3), ("a.txt", "A B | C |", 2), ("a.ltr", "A B C", 1), ("a.txt", "ab,c", 2)],
)
def test_references_are_words_or_labels(transcribe, data, tmp_path, name, line, words):
    (tmp_path / name).write_text(line)
    printed = transcribe(data / "audio/0test.wav", "--references", tmp_path / name)[1]
    assert f"in the {words} words of" in printed


@pytest.mark.parametrize(
    ("letters", "words"),
    [("KIİRBOG'", ["KIR", "KİR", "BOG'"]), ("kıirbog'", ["kır", "kir", "bog'"])],
)
def test_references_are_spelled_as_prepare_spells(tmp_path, letters, words):
    dictionary = Dictionary()
    for letter in f"|{letters}":
        dictionary.add_symbol(letter)
    recogniser = SimpleNamespace(dictionary=dictionary, joining="letter", labels="ltr")
    (path := tmp_path / "a.txt").write_text("kır kir bog‘\nKIR KİR BOG‘\n", encoding="utf-8")
    assert read_references(TextFile(path), 2, recogniser) == [words, words]


def test_an_unknown_letter_never_matches_unk(transcribe, imported_ctc, data, tmp_path, caplog):
    state = torch.load(imported_ctc[1], weights_only=False)
    state["model"]["w2v_encoder.proj.bias"][3] = 1e3
    torch.save(state, tmp_path / "unk.pt")
    (tmp_path / "a.ltr").write_text("Z |")
    flags = (data / "audio/0test.wav", "--references", tmp_path / "a.ltr")
    assert "wer 100.000" in transcribe(*flags, checkpoint=tmp_path / "unk.pt")[1]
    assert "that the model cannot write, so their words count as errors: Z" in caplog.text


def as_data2vec(state):
    state["cfg"]["model"]["w2v_args"]["model"]["_name"] = "data2vec_audio"


def with_adapters(state):
    for name in ("W_a", "W_b"):
        state["model"][f"w2v_encoder.w2v_model.encoder.layers.0.adapter_layer.{name}"] = torch.ones(
            1
        )


@pytest.mark.parametrize(
    ("change", "fix"), [(as_data2vec, "give --user-dir "), (with_adapters, "main branch")]
)
def test_a_model_that_fairseq_lacks_gets_one_line(
    transcribe, imported_ctc, data, tmp_path, change, fix
):
    change(state := torch.load(imported_ctc[1], weights_only=False))
    torch.save(state, tmp_path / "model.pt")
    (line,) = transcribe(data / "audio/0test.wav", checkpoint=tmp_path / "model.pt")[1].splitlines()
    assert fix in line


def test_another_kind_of_checkpoint_is_refused(transcribe, data, teacher, recogniser):
    for checkpoint in (teacher, *(recogniser(x).split()[-1] for x in ("wav2vec", "hubert"))):
        assert "not trained with CTC" in transcribe(data / "audio", checkpoint=checkpoint)[1]


def test_an_input_is_not_overwritten(imported_ctc, data, capsys):
    manifest = str(data / "audio/test.tsv")
    assert main(["transcribe", str(imported_ctc[1]), "--input", manifest, "--output", manifest])
    assert "would overwrite" in capsys.readouterr().err


def test_a_fine_tuned_hubert_needs_no_other_file(transcribe, data, tmp_path):
    encoder = write_encoder(data, "hubert", tmp_path / "encoder.pt")
    fit = partial(train, data / "audio", model=fine_tuning("hubert", encoder))
    for name in ("fused_ctc", "ctc"):
        fit(tmp_path / name, f"--criterion {name} --max-update 1")
    ours, stock = (
        partial(
            transcribe, data / "audio/valid.tsv", checkpoint=tmp_path / x / "checkpoint_last.pt"
        )
        for x in ("fused_ctc", "ctc")
    )
    rows, printed = stock()
    assert len(rows) == 6 and "words of" in printed
    encoder.unlink()
    assert ours()[0] == rows and f"built from {encoder}, which does not" in stock()[1]
    assert load_model_ensemble([f"{tmp_path}/fused_ctc/checkpoint_last.pt"])[0]
