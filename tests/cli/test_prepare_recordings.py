import csv
import shlex
import unicodedata
from collections import Counter

import numpy as np
import pytest
import soundfile
import torch
from fairseq.checkpoint_utils import load_model_ensemble_and_task
from fairseq.data.audio.raw_audio_dataset import FileAudioDataset

from fairseq_ext.cli import main
from fairseq_ext.tools.conversion.import_hf import import_hf
from fairseq_ext.tools.transcription.spelling import Spelling
from tests.support.commands import USER_DIR, run
from tests.support.hugging_face import LETTERS, save_tiny_speech
from tests.support.sounds import encode, mp3_of_no_stated_length

SENTENCES = ["Über Bäche, ab!", 'Er sagte: "groß".', "C’est ça", "ABC – cab"]
QUICKLY = "--cpu --num-workers 0 --max-update 1 --log-format json --log-interval 1"


def tone(seconds, rate=16000, hertz=440):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


def write_table(path, rows, header=("path", "sentence")):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


@pytest.fixture
def table(tmp_path):
    for number in range(4):
        soundfile.write(tmp_path / f"{number}.wav", tone(1), 16000)
    return write_table(tmp_path / "a.csv", [(f"{n}.wav", x) for n, x in enumerate(SENTENCES)])


@pytest.fixture
def prepare(tmp_path, capsys):
    """Gives the command that it printed, or None after a refusal, and what else it said."""

    def call(table, *flags):
        words = ["prepare", "--train", table, "--audio-column", "path", *flags]
        failed = main(list(map(str, [*words, "--output", tmp_path / "data"])))
        command, said = capsys.readouterr()
        assert bool(failed) == ("error: " in said) == (not (tmp_path / "data").exists())
        assert not list(tmp_path.glob(".data*"))
        return None if failed else command, said

    return call


def lines(tmp_path, name):
    return (tmp_path / "data" / name).read_text(encoding="utf-8").splitlines()


def train_with(command, flags=""):
    program, options = command.replace("\\\n", " ").split(maxsplit=1)
    words = shlex.split(options)
    assert program == "fairseq-train" and words[words.index("--user-dir") + 1] == str(USER_DIR)
    return run("train", f"{options} {QUICKLY} {flags}")


def test_common_voices_layout_becomes_a_recogniser(prepare, tmp_path, capsys):
    (tmp_path / "clips").mkdir()
    rows = ["client_id\tpath\tsentence\tup_votes"]
    for number, sentence in enumerate(SENTENCES):
        stereo = np.stack([tone(1, 48000)] * 2, axis=1)
        soundfile.write(tmp_path / f"clips/{number}.mp3", stereo, 48000)
        rows.append(f"x\t{number}.mp3\t{sentence}\t2")
    (table := tmp_path / "train.tsv").write_text("\n".join(rows), encoding="utf-8")
    command, said = prepare(table, "--valid", table)
    assert lines(tmp_path, "train.ltr") == [
        "ü b e r | b ä c h e | a b |",
        "e r | s a g t e | g r o ß |",
        "c ' e s t | ç a |",
        "a b c | c a b |",
    ]
    assert "Case: made lower\n" in said and "8 converted to one channel at 16000 Hz" in said
    assert 'Punctuation: removed " (4) , (2) ! (2) : (2) . (2) – (2)\n' in said
    assert "spelled out" not in said and "Left out" not in said
    root, *clips = lines(tmp_path, "train.tsv")
    for name, length in (clip.split("\t") for clip in clips):
        samples, rate = soundfile.read(f"{root}/{name}")
        assert (rate, samples.shape) == (16000, (int(length),)) and abs(int(length) - 16000) < 800
        assert np.abs(np.fft.rfft(samples, 16000)).argmax() == 440
    assert train_with(command).column("wer", "valid")[0] > 0
    words = f"--input {root}/valid.tsv --output {tmp_path}/out.tsv".split()
    assert main(["transcribe", f"{root}-checkpoints/checkpoint_best.pt", *words]) == 0
    assert "errors in the 41 characters" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["wav2vec2", "hubert"])
def test_a_kept_head_gains_rows_for_new_letters(kind, prepare, table, tmp_path):
    # With no <s> of its own, the import has a row that can never win.
    tokens = [x for x in LETTERS if x != "<s>"]
    source = save_tiny_speech(kind, "ForCTC", tmp_path / "hf", tokens, normalize=True)
    (source / "tokenizer_config.json").write_text('{"bos_token": null}')
    import_hf(str(source), tmp_path / "imported")
    command, said = prepare(table, "--valid", table, "--pretrained", tmp_path / "imported")
    assert lines(tmp_path, "train.ltr")[:2] == [
        "Ü B E R | B Ä C H E | A B |",
        "E R | S A G T E | G R O ß |",
    ]
    letters = [line.split()[0] for line in lines(tmp_path, "dict.ltr.txt")]
    assert letters[:5] == list("|ABCE") and "ß" in letters and "'" not in letters
    assert "Case: made upper, as the model's" in said and "gains rows for E (5) R (3)" in said
    assert "0 converted" in said and lines(tmp_path, "train.tsv")[1] == f"{tmp_path}/0.wav\t16000"
    trained = train_with(command, "--lr 1e-9").weights
    (before,), _, _ = load_model_ensemble_and_task([str(tmp_path / "imported/model.pt")])
    for name, old in before.w2v_encoder.proj.named_parameters():
        new = trained[f"w2v_encoder.proj.{name}"]
        assert len(new) == 4 + len(letters) and old.min() < -1000 * (name == "bias")
        torch.testing.assert_close(new[:8], old)
        torch.testing.assert_close(new[8:], old[4:].mean(0).expand_as(new[8:]))


def test_an_encoder_with_no_head_sets_the_rate(prepare, table, tmp_path):
    source = save_tiny_speech("wav2vec2", "ForPreTraining", tmp_path / "hf")
    settings = source / "preprocessor_config.json"
    settings.write_text(settings.read_text().replace("16000", "8000"))
    import_hf(str(source), tmp_path / "imported")
    command, said = prepare(table, "--pretrained", tmp_path / "imported/model.pt")
    assert "3 train clips" in said and "1 valid clips" in said and "for a new CTC head" in said
    names = [x for split in ("train", "valid") for x in lines(tmp_path, f"{split}.tsv")[1:]]
    assert sorted(names) == [f"audio/train/{n + 2}-{n}.flac\t8000" for n in range(4)]
    assert train_with(command).column("num_updates") == [1]


def test_the_command_that_import_hf_prints_trains(imported_ctc, data, tmp_path, capsys):
    assert main(["import-hf", str(imported_ctc[0]), "--output", str(tmp_path / "new")]) == 0
    command = capsys.readouterr().out.replace("$DATA", str(data / "audio"))
    assert "--normalize" in command and train_with(command).column("num_updates") == [1]


def test_every_clip_that_is_left_out_is_named(prepare, tmp_path):
    for name, seconds in (("good", 1), ("long", 2.1), ("short", 0.1), ("fits", 0.105), ("cut", 1)):
        soundfile.write(tmp_path / f"{name}.wav", tone(seconds), 16000)
    (tmp_path / "cut.wav").write_bytes((tmp_path / "cut.wav").read_bytes()[:9000])
    (tmp_path / "text.wav").write_text("no audio")
    faults = {
        "gone.wav": "No such file",
        "text.wav": "as audio",
        "cut.wav": "cut short",
        "long.wav": "longer than 2 s",
        "short.wav": "make 4 frames, and it needs 5",
        "": "names no clip",
    }
    rows = [*((name, "all") for name in faults), ("good.wav", "..."), ("fits.wav", "all")]
    table = write_table(tmp_path / "a.csv", rows + [("good.wav", "a")] * 7)
    _, said = prepare(table, "--valid", table, "--test", table, "--max-seconds", 2)
    listed = lines(tmp_path, "left_out.tsv")
    for line, reason in enumerate([*faults.values(), "no words"], 2):
        (named, *_) = (x for x in said.splitlines() if f"a.csv, line {line}: " in x)
        assert reason in named and reason in listed[line - 1]
    assert "Left out 19," in said and len(listed) == 20
    assert lines(tmp_path, "train.ltr") == ["a l l |"] + ["a |"] * 7
    # A test set keeps whatever can be transcribed.
    assert [x.split("\t")[1] for x in lines(tmp_path, "test.tsv")[1:3]] == ["33600", "1600"]


def test_names_as_other_systems_write_them(prepare, tmp_path):
    (tmp_path / "in").mkdir()
    names = {"in\\a.wav": "in/a.wav", "ü.wav": unicodedata.normalize("NFD", "ü.wav")}
    names |= {x: x for x in ("a\tb.wav", "12:30.WAV", str(tmp_path / "in/whole.flac"))}
    for name in names.values():
        soundfile.write(tmp_path / name, tone(1), 16000)
    table = write_table(tmp_path / "a.csv", [(x, "a") for x in names], ("Path", "Transcript"))
    command, said = prepare(table, "--valid", table)
    assert "Left out" not in said and train_with(command).column("nsentences") == [5]


def test_fairseqs_loader_gets_every_clip_whole(prepare, tmp_path):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 32000)
    # libsndfile reads only the start of the first, and cannot tell the length of the second.
    mp3_of_no_stated_length(tmp_path / "mp3.wav", noise[:8000], np.zeros(24000), 16000)
    flac = bytearray(encode(tmp_path / "a.flac", noise, "flac", 16000).read_bytes())
    flac[22:26] = bytes(4)
    (tmp_path / "piped.flac").write_bytes(flac)
    encode(tmp_path / "phone.m4a", noise, "aac", 16000)
    encode(tmp_path / "browser.webm", noise, "libopus", 16000)
    names = ["mp3.wav", "piped.flac", "phone.m4a", "browser.webm", "a.flac"]
    table = write_table(tmp_path / "a.csv", [(name, "a") for name in names])
    assert "8 converted" in prepare(table, "--valid", table)[1]
    dataset = FileAudioDataset(tmp_path / "data/train.tsv", 16000)
    lengths = [len(dataset[index]["source"]) for index in range(5)]
    assert lengths == list(dataset.sizes) and all(32000 <= x < 34000 for x in lengths)


def test_ljspeechs_layout(prepare, tmp_path):
    (tmp_path / "wavs").mkdir()
    texts = ['"Printing, he said', 'in 1.5" type,', '"Yes," and no', "IŞIK", "kır"]
    for number in range(5):
        soundfile.write(tmp_path / f"wavs/LJ1.{number}.wav", tone(1), 16000)
    (tmp_path / "wavs/LJ1.0.mp3").write_text("a copy that has lost more")
    rows = (f"LJ1.{number}|{text}|{text}\n" for number, text in enumerate(texts))
    (table := tmp_path / "metadata.csv").write_text("".join(rows), encoding="utf-8")
    prepare(table, "--valid", table, "--no-header", "--audio-column", 1, "--text-column", 3)
    assert lines(tmp_path, "train.tsv")[1:] == [
        f"{tmp_path}/wavs/LJ1.{number}.wav\t16000" for number in range(5)
    ]
    # The whole table shows that its I has no dot, which the fourth row alone does not.
    assert lines(tmp_path, "train.ltr")[2:4] == ["y e s | a n d | n o |", "ı ş ı k |"]


def test_a_turkish_name_does_not_change_an_english_corpus():
    counts = Counter("It is in it, I think. " * 9 + "İzmir Topkapı")
    assert Spelling("", counts).words("I İzmir Topkapı") == ["i", "izmir", "topkapı"]
    assert Spelling("|AB", counts).words("it Topkapı") == ["IT", "TOPKAPı"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--audio-root /nowhere", "such as '0.wav', are not in /nowhere; give their folder"),
        ("--audio-column file", "no audio column named file among 'path', 'sentence'"),
        ("--text-column words", "no text column named words"),
        ("--max-seconds 0.5", "4 of the 4 clips of"),
        ("--max-seconds 0", "must be greater than 0"),
        ("--regression", "--audio-column does not go with --regression"),
        ("--pretrained /nowhere", "--pretrained needs a folder made by"),
        ("--pretrained {teacher}", "is a LSTMModel; for recordings, give a wav2vec 2.0"),
    ],
)
def test_refusals_leave_no_folder(flags, message, prepare, table, teacher):
    command, said = prepare(table, *flags.format(teacher=teacher).split())
    assert command is None and message in said


@pytest.mark.parametrize(
    ("letters", "text", "labels"),
    [
        ("", "Don’t  e-mail\nİ|x", "d o n ' t | e | m a i l | i | x |"),
        ("", "İzmir IŞIK", "i z m i r | ı ş ı k |"),
        ("|AB", "bog‘lari", "B O G ' L A R I |"),
        ("|abʻ’", "bog‘ it's", "b o g ʻ | i t ’ s |"),
        ("|AB", "kır kir", "K I R | K İ R |"),
        ("", "bog‘lari tog‘ o`zbek", "b o g ' l a r i | t o g ' | o ' z b e k |"),
        ("", "‘it’s so’ ‚ja‘", "i t ' s | s o | j a |"),
        ("", "col·legi 3.5 a·b", "c o l · l e g i | 3 . 5 | a | b |"),
        ("", "ג׳ו ինչո՞ւ ΟΔΟΣ", "ג ׳ ו | ի ն չ ո ւ | ο δ ο ς |"),
        ("|AB", "don't straße", "D O N T | S T R A ß E |"),
        ("|ABß-", "a-b", "A - B |"),
        ("|aB.", "Ab. c!", "A b . | c |"),
        ("|ab", "A\u00adB 1\u200cc", "a b | 1 \u200c c |"),
        ("|中文", "中文。", "中 文 |"),
    ],
)
def test_spelling(letters, text, labels):
    assert Spelling(letters)(text) == labels
