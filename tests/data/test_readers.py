import bz2
import gzip
import json
import lzma

import pytest

from launcher.data import readers

TEXTS = ["Café, open; really", 'two\nlines "quoted"', "007"]
CSV = 'id,text\n1,"Café, open; really"\n2,"two\nlines ""quoted"""\n3,007\n'
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CLEAN = {
    "d.txt": ("\n\n".join(TEXTS) + "\n", ["\n\n".join(TEXTS) + "\n"]),
    "d.csv": (CSV, TEXTS),
    "d.jsonl": ("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS), TEXTS),
    "d.json": (json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n", TEXTS),
}
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-le": lambda text: text.encode("utf-16-le"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "blank-lines-round-it": lambda text: f"\n \n{text}\n\n".encode(),
    "no-last-line-end": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bz2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("name", CLEAN)
def test_however_a_file_was_saved_it_gives_the_same_samples(work, name):
    content, expected = CLEAN[name]
    for habit, save in SAVED_AS.items():
        assert work.texts(work.write(name, save(content))) == expected, habit
    assert work.texts(work.write(f"{name}.gz", gzip.compress(content.encode()))) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.csv", "id;text\n1;a, b\n2;cd\n"),
        ("d.csv", "sep=;\nID;TEXT\n1;a, b\n\n;\n2;cd\n"),
        ("d.csv", 'My export\n\nid, Text\n1, "a, b"\n2, cd\n'),
        ("d.csv", 'text,,\n"a, b",,\ntext,,\ncd,,\n'),
        ("d.tsv", "text\na, b\ncd\n"),
        ("d.jsonl", '{"Text": "a, b"}\n\n  \n{"text": null}\n\ufeff{"TEXT": "cd"}'),
        ("d.jsonl", '[{"text": "a, b"},\n{"text": "cd"}]'),
        ("d.json", '{"text": "a, b"}\n{"text": "cd"}\n'),
        ("d.json", '["a, b", "cd"]'),
    ],
)
def test_tables_as_people_type_them(work, name, content):
    assert work.texts(work.write(name, content)) == ["a, b", "cd"]


@pytest.mark.parametrize("name", CLEAN)
def test_where_a_read_ends_makes_no_difference(work, name, monkeypatch):
    content, expected = CLEAN[name]
    for size in (8, 9, 13):
        monkeypatch.setattr(readers, "_STRETCH", size)
        assert work.texts(work.write(f"{size}{name}", content)) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("d.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', "d.jsonl, line 3: not valid JSON"),
        ("d.jsonl", '{"text": "ab"}\n' * 9000 + '{"text": "cut sho', "line 9001: not valid JSON: Unterminated"),
        ("d.jsonl", '{"text": "a"}\n{"body": "b"}\n', "line 2: no column 'text' among ['body']"),
        ("d.jsonl", '{"Text": "a", "TEXT": "b"}', "line 1: the columns ['Text', 'TEXT'] could each be 'text'"),
        ("d.jsonl", '{"text": "a", "text": "b"}', "line 1: not valid JSON: the key 'text' appears twice"),
        ("d.jsonl", '{"text": 7}', "line 1: 'text' is 7, not text"),
        ("d.jsonl", '{"text": "\\ud83d"}', "line 1: 'text' holds '\\ud83d', which is half of a character"),
        ("d.jsonl", '{"messages": []}', "this looks like data=chat"),
        ("d.json", '[\n{"text": "a"},\n{"text": []}]', "d.json, line 3 (row 2): 'text' is [], not text"),
        ("d.json", '[\n{"text": "a"},\n', "d.json, line 3: not valid JSON"),
        ("d.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "d.csv, line 4: the row has 3 cells and the header has 2"),
        ("d.csv", 'id,text\n1,a\n2,"open\n3,c\n', "d.csv, line 3: not valid CSV"),
        ("d.csv", "type;body\ntext;hello\nimage;cat\n", "line 1: no column 'text' among ['type', 'body']"),
        ("d.csv", "text,text\na,b\n", "line 1: two columns are named 'text'"),
        ("d.txt", b"a line\n" * 20000 + b"caf\xe9\n", "d.txt, line 20001: holds bytes that are not valid UTF-8"),
        ("d.txt", b"PK\x03\x04\x14\x00\x06\x00", "line 1: holds a NUL byte"),
        ("d.txt.gz", gzip.compress(b"some words " * 99, mtime=0)[:-9], "d.txt.gz: cannot be read"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_named_with_its_file_and_line(work, name, content, expected):
    assert expected in work.refusal(work.write(name, content))


def test_another_encoding_or_column_can_be_named(work):
    work.write("d.csv", "Body\ncafé\n".encode("cp1252"))
    assert "data.encoding=cp1252" in work.refusal("d.csv", column="body")
    assert work.texts("d.csv", column="body", encoding="cp1252") == ["café"]
    assert work.refusal("d.csv", encoding="base64").startswith("data.encoding")


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [("d.jsonl", '{"text": "', '"}\n'), ("d.json", '["', ""), ("d.csv", "text\n", "\n")],
)
def test_a_row_past_the_size_limit_is_refused(work, name, start, end):
    assert "limit of 16,777,216 characters" in work.refusal(work.write(name, start + "a" * (17 << 20) + end))


@pytest.mark.parametrize("depth", [32, 100_000])
def test_a_row_past_the_nesting_limit_is_refused(work, depth):
    def nested(lists):
        return work.write("d.jsonl", '{"text": "ab", "extra": ' + "[" * lists + "]" * lists + "}")

    assert work.texts(nested(31)) == ["ab"]
    assert "line 1: the row is nested deeper than the limit of 32" in work.refusal(nested(depth))


def test_joined_tables_are_read_under_each_header(work):
    work.write("d.csv", "\ufeffid,text\n1,first\n\ufeffid,text\n2,second\nText,ID\nthird,3\n")
    assert work.texts("d.csv") == ["first", "second", "third"]
    assert "d.csv: a repeated header is left out (2 rows, first at d.csv, line 3)" in work.open("d.csv").warnings


def test_a_stray_quote_is_named_and_can_be_read_as_text(work):
    texts = ['"I was not there, he said.', "Second row.", 'The board is 12"', "Fourth row."]
    work.write("d.tsv", "id\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts)))
    warning = work.open("d.tsv").warnings[0]
    assert "look like rows (1 row, first at d.tsv, line 2)" in warning
    assert "data.csv_quotes=false" in warning
    assert work.texts("d.tsv", csv_quotes=False) == texts
    assert "data.csv_quotes=false" in work.refusal(work.write("d.tsv", 'id\ttext\n1\t"Hello," she said.\n'))
    assert work.texts("d.tsv", csv_quotes=False) == ['"Hello," she said.']


@pytest.mark.parametrize("content", ['id,text\n,"Well, yes,\nand, no."\n', 'id\ttext\n\t"def f():\n\treturn 1"\n'])
def test_prose_and_code_over_several_lines_are_no_stray_quotes(work, content):
    assert work.open(work.write("d.csv", content)).warnings == []


def test_a_second_column_of_the_same_name_is_named_as_unused(work):
    work.write("d.csv", "system,prompt,completion,system\nBe brief.,When?,Nine.,Be long.\n")
    assert work.texts("d.csv", kind="chat") == ["system: Be brief.\nuser: When?\nassistant: Nine.\n"]
    assert "the column 'system (column 4)' is not used" in work.open("d.csv", kind="chat").warnings[0]
