import csv

import pytest

from bittrue import InputError
from bittrue._data.decoders.delimited import open_delimited


def opened(content, tmp_path):
    (path := tmp_path / "a.csv").write_text(content, newline="")
    return open_delimited(path, "a table", ("text", "label"))


@pytest.mark.parametrize(
    ("content", "header", "rows"),
    [
        ("1,2.5\n\n3,4\n", None, [["1", "2.5"], ["3", "4"]]),
        (",a,b\n0,1,\n,,\n", 0, [["", "a", "b"], ["0", "1", ""]]),
        ("1,5;2,5\r\n3;4\r\n", None, [["1,5", "2,5"], ["3", "4"]]),
        ('0, "b, c"\n1, d\n', None, [["0", "b, c"], ["1", "d"]]),
        ('text,label\n"a;\nb;\nc",1\nd; e,0\n', 0, [["text", "label"], ["a;\nb;\nc", "1"], ["d; e", "0"]]),
        ('text\tlabel\n"a\t1\nb"\t0\n', 0, [["text", "label"], ['"a', "1"], ['b"', "0"]]),
        ('label\ttext\n1\t"a" b\n0\tsaid "" c\n', 0, [["label", "text"], ["1", '"a" b'], ["0", 'said "" c']]),
        ('"text"\t"label"\n"a b"\t"1"\n', 0, [["text", "label"], ["a b", "1"]]),
        ("Text\na, b\nc, d\n", 0, [["Text"], ["a, b"], ["c, d"]]),
        ('text\na\n""\n  \nb\n', 0, [["text"], ["a"], [""], ["b"]]),
        ("Text, May\n\nid;text\n1;a\n", 1, [["Text, May"], ["id", "text"], ["1", "a"]]),
        ("Text, May\nnote,label\ntext,1\n", 1, [["Text", "May"], ["note", "label"], ["text", "1"]]),
        ("Report,2024\ntext,label\na,1\n", 1, [["Report", "2024"], ["text", "label"], ["a", "1"]]),
        ("text\tlabel\na\t1\n,,\n", 0, [["text", "label"], ["a", "1"]]),
        ("\n", None, []),
    ],
)
def test_separators_titles_and_quotes(content, header, rows, tmp_path):
    table = opened(content, tmp_path)
    assert (table.header, list(table.rows())) == (header, rows)


@pytest.mark.parametrize("separator", "\t;|,")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_the_csv_module_writes_comes_back(separator, quoting, tmp_path, rng):
    texts = ["a" + "".join(rng.choice([*'ab ,;|\t"', "\nb"], 8)) + "z" for _ in range(50)]
    rows = [["text", "label"], *([text, str(at % 2)] for at, text in enumerate(texts))]
    with (path := tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(rows)
    assert list(open_delimited(path, "a table", ("text",)).rows()) == rows


@pytest.mark.parametrize("count", [3, 50_000])
def test_a_quotation_mark_that_never_closes_is_refused_by_name(count, tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*a\.csv as a table"):
        list(opened('text,label\n"a,1\n' + "b,0\n" * count, tmp_path).rows())
