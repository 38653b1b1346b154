import re

import pytest

from examples.translation.corpus import pronunciations, read_corpus
from examples.translation.demo import error_rates
from fairseq_ext.files import InputError
from tests.support.commands import ROOT, execute


def write_corpus(folder, text="ein größerer hund\nzwei katzen\n", encoding="utf-8"):
    folder.mkdir()
    for split in ("train", "valid", "test"):
        for language in ("de", "en"):
            (folder / f"{split}.{language}").write_bytes(text.encode(encoding))
    return folder


def test_the_demo_runs_on_a_users_folder(tmp_path):
    folder = write_corpus(tmp_path / "my data")
    options = f"--data '{folder}' --src de --tgt en --minutes 0.005 --runs {tmp_path}"
    output = execute(f"python -m examples.translation.demo {options}", cwd=ROOT).stdout
    assert re.search(r"^BLEU \d", output, re.MULTILINE)
    assert "reference: ein größerer hund" in output
    assert next(tmp_path.glob("demo-*/loss.png")).read_bytes().startswith(b"\x89PNG")


def test_windows_files_give_the_same_corpus(tmp_path):
    windows = write_corpus(tmp_path / "a", "ein größerer hund\r\nzwei katzen\r\n\r\n", "utf-16")
    assert read_corpus(windows, "de", "en") == read_corpus(write_corpus(tmp_path / "b"), "de", "en")


def test_unequal_files_are_refused(tmp_path):
    folder = write_corpus(tmp_path / "a")
    (folder / "valid.en").write_text("one line\n")
    with pytest.raises(InputError, match=r"valid.de has 2 lines but .*valid.en has 1"):
        read_corpus(folder, "de", "en")


def test_held_out_words_are_not_trained_on():
    corpus = pronunciations()
    assert len(corpus["test"]) == 1000
    assert not dict(corpus["test"]).keys() & dict(corpus["train"]).keys()


def test_error_rates():
    rates = error_rates(["K AE T", "D AO G Z"], ["K AE T", "D AA G"])
    assert rates == "phoneme error rate 33.3%, word error rate 50.0%"
