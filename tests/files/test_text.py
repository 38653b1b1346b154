import gzip
import tracemalloc

import pytest

from fairseq_ext.files import InputError
from fairseq_ext.files.text import MAX_ROW_CHARACTERS, TextFile

TEXT = "größer als 5 €\ncafé “crème”\n"


def read(tmp_path, content, encoding=None):
    (tmp_path / "file").write_bytes(content)
    return "".join(TextFile(tmp_path / "file", encoding))


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_any_usual_way_of_saving_reads_the_same(tmp_path, encoding, ending):
    assert read(tmp_path, TEXT.replace("\n", ending).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a\nпривет\n", "cp1251"),
        ("a\n日本語です\n", "cp932"),
        ("a\nfür\n", "mac-roman"),
        ("a\nKartımı kaybettim, şimdi ne yapmalıyım, bu doğru değil\n", "cp1254"),
    ],
)
def test_another_code_page_is_asked_for_not_guessed(tmp_path, text, encoding):
    with pytest.raises(InputError, match=r"line 2: .*not utf-8.*--encoding"):
        read(tmp_path, text.encode(encoding))
    assert read(tmp_path, text.encode(encoding), encoding) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é\n".encode() + "é\n".encode("cp1252"), "line 2: .*is not utf-8"),
        ("I lost it at the café\n".encode() * 50 + b"it\x92s gone\n", "line 51: .*is not utf-8"),
        (b"it\x92s gone\n" + "I lost it at the café\n".encode(), "line 1: .*is not utf-8"),
        (b"\xef\xbb\xbfa line\nand a second\0\n", "line 2: holds a NUL"),
        (gzip.compress(b"text,label\n" * 9, mtime=0), "line 1: holds a NUL, or is not utf-8"),
        ("abc".encode("utf-16")[:-1], "is cut short or is not utf-16"),
        (b"a\n" + b"x" * (MAX_ROW_CHARACTERS + 1), "line 2: longer than the limit"),
    ],
    ids=["mixed", "stray", "stray-first", "nul", "gzip", "cut", "long"],
)
def test_bad_files_are_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "text",
    [
        "text,label\na a ,ñ日",
        "a€ña한\n ,x,;a\t\n€|",
        "\x1b[0m\x07ab\n",
        "GIF89a,x\n",
        "a",
        "a +AGE- b\n",
    ],
)
def test_utf8_is_never_taken_for_anything_else(tmp_path, text, caplog):
    assert read(tmp_path, text.encode()) == text and not caplog.text


def test_a_late_character_settles_the_encoding(tmp_path):
    text = "how do I top up my card?\n" * 100_000 + "it costs £5 at the café\n"
    assert read(tmp_path, text.encode("cp1252")) == read(tmp_path, text.encode()) == text


def test_a_utf8_file_is_never_held_whole(tmp_path):
    (tmp_path / "file").write_text(TEXT * 1_500_000, encoding="utf-8")
    tracemalloc.start()
    TextFile(tmp_path / "file")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "file").stat().st_size / 2
