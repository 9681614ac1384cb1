"""The one writer of CSV."""

import csv
from pathlib import Path

from resnet.inference.listing import located, read_list
from resnet.records.dictionary import read_dictionary
from resnet.records.text import unescape_formula, write_table

FORMULAS = ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\t=1", "\n=1", "\uff1d1", "'=1"]


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_no_heading_or_cell_is_a_formula_and_all_can_be_read_back(tmp_path):
    write_table(tmp_path / "t.csv", FORMULAS, [FORMULAS, [Path("=a.jpg"), -1.5, "'tis", "a=b", None]])
    heading, cells, others = rows_of(tmp_path / "t.csv")
    assert heading == cells == [f"'{text}" for text in FORMULAS]
    assert list(map(unescape_formula, heading)) == FORMULAS
    assert others == ["'=a.jpg", "-1.5", "'tis", "a=b", ""]


def test_a_table_shows_no_signature(tmp_path):
    write_table(tmp_path / "t.csv", ["url"], [["https://me:pw@host/a.jpg?sig=hush"]])
    assert rows_of(tmp_path / "t.csv")[1] == ["https://***@host/a.jpg?***"]


def test_our_readers_get_the_true_names(tmp_path):
    write_table(tmp_path / "classes.csv", ["index", "name"], [[0, "=1+1"], [1, "cat"]])
    assert read_dictionary(tmp_path / "classes.csv").names == ["=1+1", "cat"]
    (tmp_path / "-1.jpg").touch()
    write_table(tmp_path / "list.csv", ["image", "score"], [["-1.jpg", 0.5]])
    [entry] = map(located, read_list(str(tmp_path / "list.csv"), [tmp_path]))
    assert (entry.name, entry.path) == ("-1.jpg", tmp_path / "-1.jpg")
