"""Every format, and every way of saving it, gives the pairs of a clean file."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from bmc_platform import storage
from bmc_platform.data import json_files, limits, sources
from bmc_platform.errors import UserError
from tests.data.samples import CALL, assistant, read, texts, user
from tests.support.tiny import write_jsonl

EXPECTED = [
    ("Agent number?", "007", "NA"),
    ('Say "yes"; or no, please', "Line one\nline two\u2028still two", "2020-01-01"),
    ("Café 中文?", "null", "1.50"),
    ("List?", '["a"]', "\tTRUE "),
]
ROWS = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in EXPECTED]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "chosen", "rejected"), rows=EXPECTED):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def saved(folder, name, content):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def as_parquet(rows):
    parquet.write_table(pa.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


SWAPPED = [(prompt, rejected, chosen) for prompt, chosen, rejected in EXPECTED]
FILES = {
    "clean.jsonl": LINES,
    "no-suffix": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n"),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n").rstrip(),
    "letter-case.JSONL": LINES.replace('"prompt"', '"Prompt"').replace('"chosen"', '"CHOSEN "'),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": "\ufeff" + json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "data": ROWS}, indent=1),
    "pandas.json": json.dumps({key: {str(n): row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}),
    "columns.json": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "array.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "table.csv.bz2": bz2.compress(table().encode()),
    "tabs.tsv": table("\t"),
    "excel.csv": "\ufeff" + table(";", ("Prompt", "Chosen", "Rejected")).replace("\n", "\r\n"),
    "title.csv": "Pairs, spring 2026;;\n;;\n" + table(";") + ";;\n",
    "unicode-text.txt": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "powershell.jsonl": LINES.encode("utf-16"),
    "unmarked-utf16.csv": table().encode("utf-16-le"),
    "old-mac.csv": table().replace("\n", "\r"),
    "joined.jsonl": LINES.replace("}\n{", "}\ufeff{", 1).replace("}\n{", "}{", 1),
    "folded.jsonl": LINES.replace(', "chosen"', ',\n "chosen"'),
    "any-wrapper.json": json.dumps({"name": "x", "dataset": ROWS}).replace("}, {", "}\n, {"),
    "joined.json": json.dumps(ROWS[:1]) + json.dumps(ROWS[1:], indent=2),
    "joined.csv": table(rows=EXPECTED[:1])
    + '\ufeff"Prompt",Rejected,Chosen'
    + table(header=(), rows=SWAPPED[1:]),
    "ends-in-delimiters.csv": table(rows=[(*row, "") for row in EXPECTED]),
    "pandas-split.json": json.dumps({"columns": list(ROWS[0]), "index": [0, 1, 2, 3], "data": EXPECTED}),
    "by-id.json": json.dumps({f"id-{number}": row for number, row in enumerate(ROWS)}),
    "same-value-twice.jsonl": LINES.replace("{", '{"id": 1, "id": 1, '),
    "unpacked-by-a-browser.jsonl.gz": LINES,
    "packed.jsonl": gzip.compress(LINES.encode()),
    "finder.zip": zipped({"pairs.csv": table(), "__MACOSX/._pairs.csv": "x", "README.md": "x"}),
    "pandas.parquet.gzip": as_parquet(ROWS),
    "hint.csv": "sep=;\n" + table(";"),
    "index.csv": table(
        ",", ("", "prompt", "chosen", "rejected"), [(n, *row) for n, row in enumerate(EXPECTED)]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_as_people_save_it_gives_the_clean_pairs(tmp_path, name):
    pairs, summary = read(saved(tmp_path, name, FILES[name]))
    assert texts(pairs) == EXPECTED
    assert ([pair.row for pair in pairs], summary["dropped"]) == ([1, 2, 3, 4], {})


cell = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r"), max_size=12)


@given(
    st.lists(st.tuples(cell, cell, cell), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.integers(1, 40),
)
def test_any_text_survives_a_table_and_a_json_window_of_any_size(
    tmp_path, monkeypatch, rows, delimiter, window
):
    rows = [(f"q{prompt}", f"{chosen}a", f"{rejected}b") for prompt, chosen, rejected in rows]
    assert texts(read(saved(tmp_path, "t.csv", table(delimiter, rows=rows)))[0]) == rows
    monkeypatch.setattr(json_files, "CHUNK", window)
    objects = [dict(zip(ROWS[0], row, strict=True), score=-1.5e-7, ok=False) for row in rows]
    assert texts(read(saved(tmp_path, "a.json", json.dumps(objects, indent=1)))[0]) == rows


def test_a_space_after_each_delimiter_is_text_unless_the_header_has_it_too(tmp_path):
    row = 'Why?, "So, yes", No\n'
    assert texts(read(saved(tmp_path, "t.csv", "prompt, chosen, rejected\n" + row))[0]) == [
        ("Why?", "So, yes", "No")
    ]
    assert texts(read(saved(tmp_path, "t.csv", "prompt,chosen,rejected\nq, a, b\n"))[0]) == [
        ("q", " a", " b")
    ]


def test_parquet_does_not_lend_one_calls_arguments_to_another(tmp_path):
    calls = [CALL, {"type": "function", "function": {"name": "clock", "arguments": {"zone": "UTC"}}}]
    rows = [
        {"prompt": "Go", "chosen": [assistant("", tool_calls=[call])], "rejected": "No"} for call in calls
    ]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "p.parquet")
    assert [pair.chosen[0]["tool_calls"][0] for pair in read(tmp_path / "p.parquet")[0]] == calls


def test_a_number_stays_as_it_was_written(tmp_path):
    lines = (
        '{"prompt": 1e3, "chosen": 1.50, "rejected": 1.5}\n{"prompt": "q", "chosen": 0, "rejected": "0.0"}'
    )
    assert texts(read(saved(tmp_path, "p.jsonl", lines))[0]) == [("1e3", "1.50", "1.5"), ("q", "0", "0.0")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("twice.jsonl", '{"prompt": "q", "chosen": "a", "rejected": "b", "chosen": "c"}\n', "two values"),
        ("twice.json", '[{"prompt": "q", "chosen": "a", "chosen": "c", "rejected": "b"}]', "two values"),
        ("shifted.csv", "prompt,chosen,rejected,note\nWell, what?,a,b,\n", "5 cells under 4"),
        ("spilt.csv", "prompt,chosen,rejected\nq,a,First\n\nand second\n", "may go on at line 4"),
    ],
)
def test_a_row_that_could_be_read_in_two_ways_is_set_aside(tmp_path, name, content, cause):
    good = table(header=()) if name.endswith("csv") else LINES
    pairs, summary = read(saved(tmp_path, name, content + good))
    assert texts(pairs) == EXPECTED and cause in str(summary["dropped_examples"])


def test_one_object_around_the_rows_may_be_larger_than_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "CHUNK", 50)
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 100)
    for name in ("wrapped.json", "pandas.json"):
        assert texts(read(saved(tmp_path, name, FILES[name]))[0]) == EXPECTED
    monkeypatch.setattr(json_files, "MAX_DOCUMENT_CHARACTERS", 200)
    with pytest.raises(UserError, match="limit of 200 characters"):
        read(tmp_path / "wrapped.json")


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
@pytest.mark.parametrize("spell", [json.dumps, repr, lambda turns: repr(turns).replace("}, {", "}\n {")])
def test_a_column_can_hold_conversations_as_text(tmp_path, spell, name):
    row = [spell([user("It's?"), assistant(reply)]) for reply in ("a", "b")]
    header = ("chosen", "rejected")
    content = (
        table(header=header, rows=[row])
        if "csv" in name
        else as_parquet([dict(zip(header, row, strict=True))])
    )
    path = saved(tmp_path, name, content)
    assert texts(read(path)[0]) == [("It's?", "a", "b")]
    columns = {"prompt": "chosen.0.content", "chosen": "rejected.1.content", "rejected": "chosen.1.content"}
    assert texts(read(path, columns=columns)[0]) == [("It's?", "b", "a")]


def test_a_folder_or_glob_is_read_in_order_without_its_sidecars(tmp_path):
    saved(tmp_path, "b.csv", table(rows=EXPECTED[2:]))
    write_jsonl(tmp_path / "a.jsonl", ROWS[:2])
    for name in ("README.md", "c.jsonl.manifest.json", ".hidden.jsonl", ".ipynb_checkpoints/a.jsonl"):
        saved(tmp_path, name, "{}")
    for data in (tmp_path, tmp_path / "*", tmp_path / "**" / "*"):
        assert sources.data_files(str(data)) == [str(tmp_path / "a.jsonl"), str(tmp_path / "b.csv")]
        assert texts(read(data)[0]) == EXPECTED
    assert texts(read(tmp_path, max_rows=3)[0]) == EXPECTED[:3]


def test_a_folders_test_split_is_read_only_on_request(tmp_path):
    write_jsonl(tmp_path / "train_prefs-00000-of-00001.jsonl", ROWS[:3])
    write_jsonl(tmp_path / "test_prefs-00000-of-00001.jsonl", ROWS[3:])
    assert texts(read(tmp_path)[0]) == EXPECTED[:3]
    assert texts(read(tmp_path, split="test")[0]) == EXPECTED[3:]
    write_jsonl(tmp_path / "train_sft-00000-of-00001.jsonl", ROWS[:1])
    with pytest.raises(UserError, match="train_prefs, train_sft"):
        read(tmp_path)
    with pytest.raises(UserError, match="no split 'dev'"):
        read(tmp_path, split="dev")


@pytest.mark.parametrize(
    "held_out", ["testing", "pairsTest", "holdout", "dev_set", "train_val", "eval/a", "valset"]
)
def test_held_out_files_are_known_by_their_usual_names(tmp_path, capsys, held_out):
    saved(tmp_path, "latest.jsonl", LINES)
    saved(tmp_path, f"{held_out}.csv", table())
    saved(tmp_path, "z.xlsx", "")
    assert texts(read(tmp_path)[0]) == EXPECTED
    assert f"{held_out}.csv, z.xlsx" in capsys.readouterr().err
    assert texts(read(tmp_path, split="all")[0]) == EXPECTED * 2


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"pairs.csv": table()}, "may be the same rows"),
        ({"bridged.jsonl": LINES, "bridged.jsonl.manifest.json": "{}"}, "may be the same rows"),
        ({"stats.json": '{"count": 4}'}, r"(?s)stats.json has no column.*If that file is not data"),
    ],
)
def test_a_folder_with_a_copy_or_a_stray_file_is_refused(tmp_path, others, message):
    for name, content in ({"pairs.jsonl": LINES} | others).items():
        saved(tmp_path, name, content)
    with pytest.raises(UserError, match=message):
        read(tmp_path)


def test_rows_that_a_split_column_holds_out_are_read_only_on_request(tmp_path):
    def file(*splits):
        rows = [ROWS[number % 4] | {"Split": split} for number, split in enumerate(splits)]
        return write_jsonl(tmp_path / "p.jsonl", rows)

    path = file("test", "train", "Validation", "test")
    pairs, summary = read(path)
    assert (texts(pairs), summary["dropped_rows"]) == (EXPECTED[1:2], {"split_column": [1, 3, 4]})
    assert texts(read(path, split="test")[0]) == EXPECTED[::3]
    assert texts(read(path, split="all")[0]) == EXPECTED
    with pytest.raises(UserError, match="no rows of that split"):
        read(path, split="dev")
    assert texts(read(file(*["test"] * 4))[0]) == EXPECTED
    with pytest.raises(UserError, match="names several splits"):
        read(file(*["test"] * 200, "train"))


def test_a_pipe_is_refused_since_it_cannot_be_read_twice(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="Save it as a file"):
        read(tmp_path / "pipe")


def test_a_saved_datasets_folder(tmp_path):
    from datasets import Dataset, DatasetDict

    DatasetDict(train=Dataset.from_list(ROWS), extra=Dataset.from_list(ROWS[:1])).save_to_disk(tmp_path)
    assert texts(read(tmp_path)[0]) == texts(read(tmp_path / "train")[0]) == EXPECTED
    assert texts(read(tmp_path, split="extra")[0]) == EXPECTED[:1]


@pytest.mark.parametrize("name", ["test.parquet", "test.csv", "test.jsonl"])
def test_a_hub_data_set_goes_through_datasets_with_its_split_and_revision(tmp_path, monkeypatch, name):
    """The real loader reads a local copy of a repository. The download itself is not covered."""
    import datasets

    saved(tmp_path / "repo", name, {"test.parquet": as_parquet(ROWS), "test.csv": table()}.get(name, LINES))
    load, asked = datasets.load_dataset_builder, []

    def from_local_copy(name, subset, revision):
        asked.append((name, subset, revision))
        return load(str(tmp_path / "repo"), cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset_builder", from_local_copy)
    assert texts(read("org/pairs", split="test", revision="v2")[0]) == EXPECTED
    assert asked == [("org/pairs", None, "v2")]
    with pytest.raises(UserError, match=r"no split 'train'\. Pick one of test"):
        read("org/pairs")


def test_only_a_bare_name_that_is_not_here_is_a_hub_data_set(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my" / "pairs").mkdir(parents=True)
    names = [
        "org/pairs_v1.0",
        "my/pairs",
        "my/typo",
        "data/pairs.xlsx",
        "data/pairs.jsonl",
        "data/pairs.gz",
        "pairs",
        "a/b/c",
        "./x",
        "a/*",
    ]
    assert list(filter(sources.is_hub_dataset, names)) == ["org/pairs_v1.0"]


def test_a_folder_in_an_object_store():
    storage.write_text("memory://data-test/pairs/part.csv", table())
    with storage.writer("memory://data-test/pairs/rest.parquet") as file:
        parquet.write_table(pa.Table.from_pylist(ROWS), file)
    assert texts(read("memory://data-test/pairs")[0]) == EXPECTED * 2


def test_a_broken_line_is_named_and_counted(tmp_path, capsys):
    pairs, summary = read(saved(tmp_path, "p.jsonl", LINES + '\n{"prompt": "cut\n' + LINES))
    assert (len(pairs), summary["rows"], summary["dropped_rows"]) == (8, 9, {"broken_line": [5]})
    assert (
        "line 6 of" in summary["dropped_examples"]["broken_line"] and "line 6 of" in capsys.readouterr().err
    )
    cut_in_a_character = (LINES + '{"prompt": "中').encode()[:-1]
    assert read(saved(tmp_path, "p.jsonl", cut_in_a_character))[1]["dropped_rows"] == {"broken_line": [5]}
    _, summary = read(saved(tmp_path, "p.csv", table() + "Well, what?,a,b\n"))
    assert "line 7 of" in summary["dropped_examples"]["broken_line"]


DEEP = '{"prompt": "q", "chosen": "a", "rejected": "b", "x": %s}\n'
REFUSALS = {
    "empty.jsonl": ("\n", "it has no rows"),
    "empty.csv": ("", "it has no rows"),
    "prose.jsonl": ("one\ntwo\n", "Most rows.*line 1 of"),
    "prose.txt": ("one\ntwo\n", "columns found are: one"),
    "book.xlsx": (zipped({"xl/workbook.xml": ""}), "Save the sheet as 'CSV UTF-8'"),
    "two.zip": (zipped({"train.csv": table(), "test.csv": table()}), "holds 2 files"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "page.json": ("\n<!DOCTYPE html>", "Download the raw file"),
    "blank.jsonl.gz": (gzip.compress(b"\n" * (limits.MAX_BLANK_LINES + 1), 1), "blank lines in a row"),
    "cells.csv.gz": (gzip.compress((table() + f'"{"a" * 9999}\n",' * 900).encode(), 1), "8,000,000"),
    "bad-from-the-start.jsonl": (LINES + "1\n" * 60_000, "50000 of 50004"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-1], "not valid JSON at line 22"),
    "typo.json": (json.dumps(ROWS, indent=1).replace('"NA"', "NA"), "not valid JSON at line 5"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "Check that it is whole"),
    "fake.parquet": (LINES, "Cannot read"),
    "latin.csv": (table().encode("cp1252", "replace"), "line 5 has the byte 0xE9.*Save it as UTF-8"),
    "latin-late.csv": (table(rows=EXPECTED[:1] * 30 + EXPECTED[2:]).encode("cp1252", "replace"), "line 32 "),
    "latin.jsonl": (LINES.encode("cp1252", "replace"), "line 3 has the byte 0xE9"),
    "latin.json": (f"[\n{LINES}]".encode("cp1252", "replace"), "line 4 has the byte 0xE9"),
    "quote.csv": (table() + '"open,a,b\nq,a,b\n', "line 7 of"),
    "twice.csv": (table(header=("prompt", "chosen", "chosen")), "two columns called 'chosen'"),
    "headless.csv": ("What?,Yes,No\nWhy?,So,Dunno\n", "columns found are: What\\?, Yes, No"),
    "deep.jsonl": (DEEP % ("[" * 40 + "]" * 40), "Row 1 .* 32 levels"),
    "deeper.jsonl": (DEEP % ("[" * 100_000), "32 levels"),
    "chatty.jsonl": (json.dumps(ROWS[0] | {"prompt": [user("a")] * 1001}), "1,000 messages"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_an_unreadable_file_is_refused_with_the_cause(tmp_path, name):
    content, message = REFUSALS[name]
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize("name", ["big.jsonl.gz", "big.json.gz", "big.csv.gz", "big.parquet"])
def test_a_row_past_the_size_limit_is_refused(tmp_path, name):
    row = ROWS[0] | {"chosen": "a" * (limits.MAX_ROW_CHARACTERS + 1)}
    if name.endswith("parquet"):
        parquet.write_table(pa.Table.from_pylist([row]), tmp_path / name)
    else:
        text = table(rows=[row.values()]) if "csv" in name else json.dumps(row if "jsonl" in name else [row])
        saved(tmp_path, name, gzip.compress(text.encode(), 1))
    with pytest.raises(UserError, match="8,000,000 characters"):
        read(tmp_path / name)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"split": "test"}, "--split applies"),
        ({"revision": "v1"}, "hub data set"),
        ({"exclude": "/none"}, "--exclude"),
    ],
)
def test_an_option_that_cannot_hold_is_refused(tmp_path, option, message):
    with pytest.raises(UserError, match=message):
        read(saved(tmp_path, "p.jsonl", LINES), **option)
