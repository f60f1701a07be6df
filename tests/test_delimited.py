import pytest

from bittrue import InputError
from bittrue._data.delimited import read_delimited


@pytest.mark.parametrize(
    ("content", "header", "rows"),
    [
        ("1,2.5\n\n3,4\n", None, [["1", "2.5"], ["3", "4"]]),
        (",a,b\n0,1,\n,,\n", None, [["", "a", "b"], ["0", "1", ""]]),
        ("1,5;2,5\r\n3;4\r\n", None, [["1,5", "2,5"], ["3", "4"]]),
        ('0, "b, c"\n1, d\n', None, [["0", "b, c"], ["1", "d"]]),
        ('text,label\n"a;\nb;\nc",1\nd; e,0\n', 0, [["text", "label"], ["a;\nb;\nc", "1"], ["d; e", "0"]]),
        ('text\tlabel\n"a\t1\nb"\t0\n', 0, [["text", "label"], ['"a', "1"], ['b"', "0"]]),
        ('"text"\t"label"\n"a b"\t"1"\n', 0, [["text", "label"], ["a b", "1"]]),
        ("Text\na, b\nc, d\n", 0, [["Text"], ["a, b"], ["c, d"]]),
        ("text,label\na\nb\n", 0, [["text", "label"], ["a"], ["b"]]),
        ("Text, May\n\nid;text\n1;a\n", 1, [["Text, May"], ["id", "text"], ["1", "a"]]),
        ('"May\ntext|id\na|1\n', 1, [["May"], ["text", "id"], ["a", "1"]]),
        ("Label, May\n3\n5\n", None, [["Label, May"], ["3"], ["5"]]),
        ("text\tlabel\na\t1\n,,\n", 0, [["text", "label"], ["a", "1"]]),
        ("\n", None, []),
    ],
)
def test_separators_titles_and_quotes(content, header, rows, tmp_path):
    (path := tmp_path / "a.csv").write_text(content, newline="")
    table = read_delimited(path, "a table", ("text", "label"))
    assert (table.header, table.rows) == (header, rows)


def test_a_quotation_mark_that_never_closes_is_refused_by_name(tmp_path):
    (path := tmp_path / "a.csv").write_text('text,label\n"a,1\n' + "b,0\n" * 50_000)
    with pytest.raises(InputError, match=r"Cannot read .*a\.csv as a table"):
        read_delimited(path, "a table", ("text",))
