import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairseq_ext.files import InputError
from fairseq_ext.tools.files.columns import Columns
from fairseq_ext.tools.files.predictions import json_line, table_writer, tsv_line
from fairseq_ext.tools.files.table import Reading, Table

ROWS = [
    ("café, crème; 5 €", "007"),
    ('she said "no"\nand left', "NA"),
    ("", "very good"),
    ("=1+1", "1.10"),
]


def read(tmp_path, name, content, required=True, columns=None, **options):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        (*row.texts, row.label)
        for row in Table(path, columns or Columns.of(required=required), Reading(**options))
    ]


def written(rows, header=("text", "label"), **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *rows])
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("name", "delimiter"), [("a.csv", ","), ("a.CSV", ";"), ("a.tsv", "\t"), ("a.txt", "\t")]
)
def test_spreadsheet_exports_read_like_the_clean_file(tmp_path, encoding, quoting, name, delimiter):
    body = written(
        [*ROWS[:2], (), ("", ""), *ROWS[2:], ()],
        (" Text", "LABEL "),
        delimiter=delimiter,
        quoting=quoting,
    )
    assert read(tmp_path, name, f'Text\r\nMy "export\r\n\r\n{body}'.encode(encoding)) == ROWS


@given(st.lists(st.text('a ,;"\t\n', max_size=6).map(str.strip), min_size=1, max_size=4))
def test_whatever_a_csv_writer_wrote_comes_back(tmp_path_factory, texts):
    rows = [(text, "x") for text in texts]
    assert read(tmp_path_factory.mktemp("t"), "a.csv", written(rows)) == rows


@pytest.mark.parametrize("text_first", [True, False])
def test_stray_quotes_in_a_tsv_are_text(tmp_path, text_first):
    texts = ['"never closed', "plain", '12 inch"', '"quoted"', '"Hi" she said', 'say "a"', '"last']
    pairs = [("text", "label"), *((text, "x") for text in texts)]
    content = "".join("\t".join(pair if text_first else pair[::-1]) + "\n" for pair in pairs)
    assert read(tmp_path, "a.tsv", content) == pairs[1:]


def test_json_lines(tmp_path):
    lines = [json.dumps({"id": 1, "Text": text, "label": label}) for text, label in ROWS[:3]]
    content = "\n\n".join(
        [*lines, '{"label": 1.10, "text": "=1+1"}', '{"text": null, "label": true}']
    )
    assert read(tmp_path, "a.jsonl", content) == [*ROWS, ("", "true")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", 'a, b\n\n"c" d\n\n'),
        ("a.csv", 'text\na, b\n\n"""c"" d"\n'),
        ("a.tsv", 'text_a\na, b\n\n"c" d'),
    ],
)
def test_an_empty_text_keeps_its_place(tmp_path, name, content):
    assert read(tmp_path, name, content, required=False) == [
        ("a, b", None),
        ("", None),
        ('"c" d', None),
    ]


def test_labels_that_look_alike_are_one(tmp_path):
    rows = [("x", "très bien"), ("x", "tre\u0300s\xa0bien ")]
    assert read(tmp_path, "a.csv", written(rows)) == [rows[0]] * 2


def test_pairs(tmp_path):
    assert read(tmp_path, "a.tsv", "label\ttext_a\ttext_b\n1\tx\t\n") == [("x", "", "1")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "body,kind\nx,y\n",
            "line 1: no text column .* among 'body', 'kind'.*--text-column",
        ),
        ("a.csv", "text,kind\nx,y\n", "no label column .*--label-column"),
        ("a.csv", "text,Text,label\n", "two columns are named 'text'"),
        (
            "a.csv",
            "text,label\nx,y\nwell, no,y\n",
            "line 3: 3 cells, but the header on line 1 has 2",
        ),
        ("a.csv", "text,label\nx\ny,z\n", "line 2: 1 cells"),
        ("a.csv", 'text,label\nx,y\n"open,y\nz,y\n', "line 3: .* quote that is not closed"),
        ("a.csv", 'text,label\n"' + "x\n" * 600_000, "line 2: .* longer than the limit"),
        ("a.csv", "", "is empty"),
        ("a.txt", "just text\n", "plain text, which has no labels"),
        ("a.json", '[{"text": "x"}]', "line 1: not a JSON object"),
        ("a.jsonl", '{"text": "x", "label": 1}\n{"text": ', "line 2: not a JSON object"),
        ("a.jsonl", '{"text": "x", "label": [1, 2]}', "'label' must be one text"),
    ],
    ids=range(12),
)
def test_what_is_ambiguous_is_named(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("label", "cell"),
    [("=A1", "'=A1"), ("@x", "'@x"), ("-1+x", "'-1+x"), ("-1", "-1"), ("007", "007")]
    + [("a\tb\nc\u2028", r"a\tb\nc\u2028"), ('"=x', '"""=x"')],
)
def test_a_label_is_neither_a_formula_nor_two_rows(label, cell):
    assert tsv_line({"label": label, "prob": [0.25, 0.75]}) == f"{cell}\t0.25 0.75"
    (line,) = json_line({"label": label}).splitlines()
    assert json.loads(line) == {"label": label}


@pytest.mark.parametrize("rows", [0, 5])
@pytest.mark.parametrize("suffix", ["csv", "CSV", "tsv", "jsonl", "json"])
def test_an_output_has_the_format_of_its_suffix(tmp_path, suffix, rows):
    labels = ["x,=2+2", "x;=2+2", 'a "b"', "007", "=1"][:rows]
    with table_writer(path := tmp_path / f"out.{suffix}", ["label", "prob"]) as write:
        for label in labels:
            write({"label": label, "prob": [0.25, 0.75]})
    lines = path.read_text().splitlines()
    if "json" in suffix:
        found = json.loads("".join(lines)) if suffix == "json" else list(map(json.loads, lines))
        assert found == [{"label": label, "prob": [0.25, 0.75]} for label in labels]
        return
    found = list(csv.reader(lines, delimiter="\t" if suffix == "tsv" else ","))
    expected = [["'=1" if label == "=1" else label, "0.25 0.75"] for label in labels]
    assert found == [["label", "prob"], *expected]
    if suffix != "tsv":
        assert all(len(row) == 1 for row in csv.reader(lines, delimiter=";"))


def test_a_format_that_is_not_written_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"as \.xlsx; end"), table_writer(tmp_path / "a.xlsx", []):
        pass


@pytest.mark.parametrize("no_header", [False, True])
@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.txt"])
@pytest.mark.parametrize("delimiter", [";", "\t", ":", " "])
def test_any_delimiter_and_quote_can_be_named(tmp_path, name, delimiter, no_header):
    rows = [*ROWS, (f"it's a{delimiter}b", "x")]
    text = written(rows, delimiter=delimiter, quotechar="'").partition("\n")
    how = {"delimiter": delimiter.replace("\t", "\\t"), "quote_char": "'", "no_header": no_header}
    columns = Columns.of(["1"], "2") if no_header else None
    assert read(tmp_path, name, "".join(text[2 * no_header :]), columns=columns, **how) == rows


@pytest.mark.parametrize(
    "content", ["'text';'label'\n'a';'b'\n", "text;label\n'a;b';c\n", "text:label\na:b\n"]
)
def test_the_message_names_the_flags_for_another_dialect(tmp_path, content):
    with pytest.raises(InputError, match="give --delimiter or --quote-char"):
        read(tmp_path, "a.csv", content)


@pytest.mark.parametrize(
    "how",
    [
        {"delimiter": ";;"},
        {"quote_char": ""},
        {"delimiter": '"'},
        {"quote_char": "'", "quoting": "none"},
    ],
)
def test_an_impossible_dialect_is_refused(tmp_path, how):
    with pytest.raises(InputError, match=r"^--(delimiter|quote-char)"):
        read(tmp_path, "a.csv", written(ROWS), **how)


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl"])
def test_a_long_text_in_the_first_rows(tmp_path, name):
    def content(text):
        rows = written([(text, "a")], delimiter="\t" if "tsv" in name else ",")
        return json.dumps({"text": text, "label": "a"}) if "json" in name else rows

    csv.field_size_limit(131072)  # as in a new process
    assert read(tmp_path, name, content("x" * 200_000)) == [("x" * 200_000, "a")]
    with pytest.raises(InputError, match="longer than the limit of 1,000,000"):
        read(tmp_path, name, content("x" * 1_000_001))


@pytest.mark.parametrize(
    "content",
    [
        "text,label\nhi,a\nlabel,text\nb,bye\n",
        "text,label\nhi,a\nText, LABEL\nbye,b\n",
        "id,text,label\nlabel,id,text\na,1,hi\nid,text,label\n2,bye,b\n",
        "| text | label |\n|---|---|\n| hi | a |\n| bye | b |\n",
        "text | label\n:- | -:\nhi | a\nlabel | text\n- | -\nb | bye\n",
        " text | label\n------+------\n hi | a\n bye | b\n",
        "text,label\n----,-----\nhi,a\nbye,b\n",
    ],
    ids=range(7),
)
def test_later_headers_and_underlines_are_no_rows(tmp_path, content):
    assert read(tmp_path, "a.txt", content) == [("hi", "a"), ("bye", "b")]


def test_a_row_may_have_a_dash_or_a_columns_name(tmp_path):
    rows = [("-", "-"), ("text", "a"), ("---", "--")]
    assert read(tmp_path, "a.csv", written(rows)) == rows


@pytest.mark.parametrize("header", ["sentence,class", "label,text,id"])
def test_a_later_header_with_other_columns_is_refused(tmp_path, header):
    with pytest.raises(InputError, match="line 3: this seems to be a header"):
        read(tmp_path, "a.csv", f"text,label\nhi,a\n{header}\nb,bye\n")
