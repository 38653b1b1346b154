"""A file is read in one way throughout, and refused if two ways fit."""

import csv
import time

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from fairseq_ext.files import InputError
from fairseq_ext.tools.files.columns import Columns
from fairseq_ext.tools.files.table import Table
from tests.files.test_table import read, written


def texts(*found):
    return [(text, None) for text in found]


@pytest.mark.parametrize(
    ("name", "content", "rows"),
    [
        (
            "a.tsv",
            "text\nlost card\ntext, call or mail me\npin blocked\n",
            texts("lost card", "text, call or mail me", "pin blocked"),
        ),
        (
            "a.txt",
            "Text, call or email me\nwhere is my card\nhello\n",
            texts("Text, call or email me", "where is my card", "hello"),
        ),
        ("a.txt", "one\ntext\tme\n", texts("one", "text\tme")),
        ("a.txt", "text,id\nhello,1\n", texts("hello")),
        ("a.csv", "text\ntext,label\nhello\n", texts("text,label", "hello")),
        ("a.csv", "My export\n\ntext\nhello\n", texts("hello")),
        ("a.csv", 'Report\n""\ntext\nhello\n', texts("hello")),
        ("a.csv", "sep=,\n# Source: us\ntext\nhello\n", texts("hello")),
        (
            "a.csv",
            "text\ntext, class, or mail\na, b, c\n",
            texts("text, class, or mail", "a, b, c"),
        ),
        ("a.csv", "id,text\n1,a\ntext,label\n2,b\n", texts("a", "label", "b")),
        ("a.csv", "Text\nid,text,label\n1,hello,a\n", [("hello", "a")]),
        ("a.csv", "Text\n\ntext,label\nhello,a\n", [("hello", "a")]),
        ("a.csv", "Saved on,Monday\ntext,label\nhello,a\n", [("hello", "a")]),
        ("a.csv", "Export,,\nid,text,label\n1,hello,a\n", [("hello", "a")]),
        ("a.csv", "text,label,notes\nhi,a,,\nbye,b,,\n", [("hi", "a"), ("bye", "b")]),
        ("a.tsv", written([("a\tb\nc", "x")], delimiter="\t"), [("a\tb\nc", "x")]),
        (
            "a.tsv",
            'text\tlabel\nHe said "no" twice\t0\n"Well, we can walk."\t1\n',
            [('He said "no" twice', "0"), ('"Well, we can walk."', "1")],
        ),
        ("a.tsv", 'text\tlabel\n"hi"\t"a"\n"x, y"\t"a"\n', [("hi", "a"), ("x, y", "a")]),
        ("a.tsv", 'text\tlabel\n"hi"\t"a"\nbye\ta\n', [("hi", "a"), ("bye", "a")]),
        ("a.tsv", 'text\tlabel\n"hi"\t"1"\nbye\t1\n', [("hi", "1"), ("bye", "1")]),
        (
            "excel.tsv",
            'text\tlabel\n"a, b"\tx\nc\tx\n"d, e"\tx\n',
            [("a, b", "x"), ("c", "x"), ("d, e", "x")],
        ),
        ("a.csv", "text,label,notes\na,x\nb,y\nc,z,n\n", [("a", "x"), ("b", "y"), ("c", "z")]),
        ("a.tsv", "label\ttext\tnotes\nx\ta\ny\tb\n", [("a", "x"), ("b", "y")]),
        ("a.tsv", "id\ttext\tc\td\n1\ta\t.\n2\tb\t.\n3\tc\t.\t.\n", texts("a", "b", "c")),
        (
            "a.csv",
            'text|label\n"Hi," he said|x\n"open|y\n',
            [('"Hi," he said', "x"), ('"open', "y")],
        ),
        ("a.jsonl", '{"text": "a"}\n{"Text": "b", "label": 1}\n', [("a", None), ("b", "1")]),
    ],
)
def test_known_answers(tmp_path, name, content, rows):
    assert read(tmp_path, name, content, required=False) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,message,type\n1,hello,text\n2,a photo,image\n", "line 1: no text column"),
        ("a.csv", "message\nhello\ntext\nbye\n", "line 1: no text column"),
        ("a.csv", "text,label,notes\nhello, there,a,\nbye,b,\n", "line 2: 4 cells"),
        (
            "a.jsonl",
            '{"text": "a", "label": "x"}\n{"text": "b", "score": 0.5}\n',
            "line 2: has text and score where earlier rows have text and label",
        ),
        ("a.tsv", "gj04\t1\t\tOur friends won't buy this.\n", "line 1: .* --no-header"),
        ("a.tsv", 'text\tlabel\n"Well, we can walk."\t1\nno\t0\n', "line 2: .* --quoting none"),
        ("a.tsv", 'text\tlabel\nb\tx\n"open\tx\n12 inch"\tx\n', "line 3: .* --quoting none"),
        ("a.tsv", 'text\tlabel\n"open\t0.5\n12 inch"\t1.5\n', "line 2: .* --quoting none"),
        ("a.csv", "text,label,\nhi,greet,\nhello, my friend,greet\n", "line 3: 'greet' is under"),
        ("a.csv", "label,text,\ngreet,hello,checked\n", "line 2: 'checked' is under"),
        ("a.csv", "label,text_a,text_b,\nx,well, no,yes\n", "line 2: 'yes' is under"),
        ("a.tsv", "id\ttext\tup\n1\ta\t0\n2\tone\nhalf\t0\n", "line 3: 2 cells.* line 4 may be"),
        ("a.tsv", "id\ttext\tup\n2\tone\n\nhalf\t0\n1\ta\t0\n", "line 2: 2 cells.* line 4 may"),
        ("a.csv", "text,id\na,1\none\nhalf,2\n", "line 3: 1 cells.* line 4 may be"),
        ("a.txt", "Text, call me\nhello, there\n", "line 1: .* --input-format"),
    ],
)
def test_refused_with_the_line(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content, required=False)


def test_the_flags_settle_it(tmp_path):
    content = 'text\tlabel\n"Well, walk."\t1\n'
    assert read(tmp_path, "a.tsv", content, quoting="none") == [('"Well, walk."', "1")]
    assert read(tmp_path, "a.tsv", content, quoting="csv") == [("Well, walk.", "1")]
    prose = "Text, call me\nhello, there\n"
    assert len(read(tmp_path, "a.txt", prose, required=False, input_format="text")) == 2


@pytest.mark.parametrize(
    ("name", "content", "text", "label"),
    [
        ("cola.tsv", 'gj04\t1\t\tsay "a", b\ngj04\t0\t*\ttext\n', "4", "2"),
        ("ag.csv", '"1","Title; x","say ""a"", b"\n"0","T","text"\n', "3", "1"),
        ("a.txt", '"say ""a"", b";1\ntext;0\n', "1", "2"),
    ],
)
def test_no_header(tmp_path, name, content, text, label):
    rows = read(tmp_path, name, content, columns=Columns.of([text], label), no_header=True)
    assert rows == [('say "a", b', "1"), ("text", "0")]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("a;0,5\nb;1,5\n", Columns.of(["1"], "2"), "the delimiter may be ',' or ';'"),
        ("a,b\nc,d\n", Columns.of(["3"], "2"), "no text column named 3 among '1', '2'"),
        (
            "a,b,c\nd,e,f\nx,y,z\ng,h\n",
            Columns.of(["1"], "2"),
            "line 4: 2 cells, but the first row",
        ),
    ],
)
def test_no_header_does_not_guess(tmp_path, content, columns, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.csv", content, columns=columns, no_header=True)


def test_a_text_that_spills_into_unnamed_columns_is_kept_whole(tmp_path, caplog):
    content = (
        "v1,v2,,,\r\nham,Go until the café closes,,,\r\n"
        "spam,You have won å£1000 in cash, call now, and claim it,\r\nham,Ok, see you,,\r\n"
    )
    rows = read(tmp_path, "a.csv", content.encode("cp1252"), columns=Columns.of(["v2"], "v1"))
    assert rows == [
        ("Go until the café closes", "ham"),
        ("You have won å£1000 in cash, call now, and claim it", "spam"),
        ("Ok, see you", "ham"),
    ]
    assert "Windows-1252" in caplog.text and caplog.text.count("columns with no name") == 1
    assert "line 3: the text goes on" in caplog.text


@pytest.mark.parametrize("empty", [",", "", " , ", "id,text"])
def test_an_empty_row_keeps_its_place_beside_the_sheet(tmp_path, empty):
    (path := tmp_path / "a.csv").write_text(f'id,text\n1,"a\na"\n{empty}\n3,b\n4,c\n,\n\n')
    rows = [(row.line, *row.texts) for row in Table(path, Columns(), every_row=True)]
    assert rows == [(2, "a\na"), (4, ""), (5, "b"), (6, "c")]
    assert len(list(Table(path, Columns()))) == 3


@pytest.mark.parametrize("header_too", [False, True])
def test_the_time_is_linear_in_the_width(tmp_path, header_too):
    def seconds(width):
        tabs, start = "\t" * width, time.process_time()
        content = f"text\tlabel{tabs * header_too}\n" + f'"a, b"\tx{tabs}\n' * 2
        assert read(tmp_path, "a.tsv", content) == [("a, b", "x")] * 2
        return time.process_time() - start

    # Sixteen times the width takes 256 times as long if each cell searches its row.
    assert seconds(64000) < 48 * min(seconds(4000), seconds(4000))


PIECES = st.sampled_from([*'ab1 ,;|"\t\né', "text", "label", '""'])
CELLS = st.lists(PIECES, max_size=5).map(lambda pieces: "".join(pieces).strip())


@settings(max_examples=600)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS), min_size=1, max_size=4),
    header=st.permutations(["text", "label", "notes"]),
    width=st.integers(1, 3),
    delimiter=st.sampled_from("\t,;|"),
    suffix=st.sampled_from(["csv", "tsv"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_what_the_csv_module_wrote_comes_back_exactly_or_is_refused(
    tmp_path_factory, rows, header, width, delimiter, suffix, quoting, ending
):
    header = [name for name in header if name in ("text", "label", "notes")[:width]]
    rows = [row[:width] for row in rows]
    # One column whose first text is "text,label" is, byte for byte, a title above a header.
    assume(width > 1 or not any("text" in row[0] and "label" in row[0] for row in rows))
    # A row that names both columns is another header.
    assume(all(list(row) == header or not {"text", "label"} <= set(row) for row in rows))
    content = written(rows, header, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    # Rows that are empty or repeat the header are left out by design.
    kept = [row for row in rows if width == 1 or (any(row) and list(row) != header)]
    named = [dict(zip(header, row)) for row in kept]
    try:
        found = read(tmp_path_factory.getbasetemp(), f"a.{suffix}", content, required=False)
    except InputError as error:
        assert ", line " in str(error) and (delimiter == "|" or "\t" in content or width == 1)
    else:
        assert found == [(row["text"], row.get("label") or None) for row in named]
