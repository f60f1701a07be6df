"""Each column and each row of a table reaches the input that it is meant for."""

import json
import tracemalloc

import numpy as np
import pytest
from support import build

import bittrue
from bittrue import InputError
from bittrue._data.labels.classes import given_labels
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.sources.reader import SourceReader

CLASSIFIER = build("(float[N,3] x) => (float[N,3] y) { y = Gemm(x, w) }", w=np.eye(3))


def read(source, shape="N,3", kind="float"):
    return bittrue.run(build(f"({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}"), source)["y"].tolist()


@pytest.fixture
def write(tmp_path):
    def written(content, name="a.csv"):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return tmp_path / name

    return written


def test_later_files_are_read_in_the_first_ones_order(write, tmp_path):
    write("a,b,c\n1,2,3\n", "1.csv")
    write("id;C;note;A;B\n7;6;odd;4;5\n", "2.csv")
    assert read(tmp_path) == [[1, 2, 3], [4, 5, 6]]


def test_the_eval_data_is_read_in_the_datas_order(write):
    data, evaluation = write("a,b,c\n9,0,0\n0,9,9\n"), write("c,label,a,b\n0,0,9,0\n0,1,0,9\n9,2,0,0\n", "b.csv")
    assert bittrue.quantize(CLASSIFIER, data, eval=evaluation, effort="fast").summary.accuracy.float_top1 == 1


@pytest.mark.parametrize("header", ["a,b,d", "a,c,c"])
def test_a_file_with_other_columns_is_refused(header, write):
    with pytest.raises(InputError, match=r"b\.csv does not have exactly one column named"):
        read([write("a,b,c\n1,2,3\n"), write(f"{header}\n4,5,6\n", "b.csv")])


@pytest.mark.parametrize("header", ["id,a,b", "a,b,Label", "a,b,target", "a,b,y", "index,a,class"])
def test_an_id_or_a_label_is_no_feature_though_the_width_fits(header, write):
    with pytest.raises(InputError, match=r"takes 3\. Rename .* if it is a feature"):
        read(write(f"{header}\n7,2,0\n4,5,1\n"))


def test_y_is_a_feature_as_a_coordinate_or_as_the_only_series(write):
    assert read(write("id,x,y,z\n5,1,2,3\n")) == [[1, 2, 3]]
    assert read(write("ds,y\n2024-01-01,1.5\n2024-01-02,2\n2024-01-03,4\n")) == [[1.5, 2, 4]]


@pytest.mark.parametrize("shape", ["N", "N,1"])
@pytest.mark.parametrize(
    "content",
    [
        "text,stars\ngood,5\nbad,1\n",
        "id,comment,label\n1,good,1\n2,bad,0\n",
        "x,text\ngood,a\nbad,b\n",
        "post,class\ngood,1\nbad,0\n",
    ],
)
def test_a_model_of_strings_gets_the_texts(shape, content, write):
    assert np.ravel(read(write(content), shape, "string")).tolist() == ["good", "bad"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [("id,comment,stars\n1,good,5\n", "which column"), ("text,label\ngood, film,1\nbad,0\n", "Sample 1 .* 3 cells")],
)
def test_texts_that_cannot_be_told_from_other_cells_are_refused(content, cause, write):
    with pytest.raises(InputError, match=cause):
        read(write(content), "N,1", "string")


@pytest.mark.parametrize("header", ["", '"a"\t"b"\t"c"\n'])
def test_every_cell_of_a_tsv_may_be_quoted(header, write):
    assert read(write(f'{header}"1.5"\t"2"\t"3"\n"4"\t"5"\t"6"\n', "a.tsv")) == [[1.5, 2, 3], [4, 5, 6]]


def test_a_first_sample_that_lacks_most_values_is_no_header(write):
    np.testing.assert_array_equal(read(write("id,a,b,c\n,,,3\n2,4,5,6\n")), [[np.nan, np.nan, 3], [4, 5, 6]])
    np.testing.assert_array_equal(read(write("NA,NA,3\n4,5,6\n")), [[np.nan, np.nan, 3], [4, 5, 6]])


def test_a_row_of_totals_is_refused(write):
    with pytest.raises(InputError, match="starts with 'Total'"):
        read(write("id,a,b,c\n1,1,2,3\n2,4,5,6\nTotal,5,7,9\n"))


def test_a_decimal_comma_far_down_tells_how_to_read_the_first_rows(write):
    assert read(write("1.250;2;3\n" * 500 + "0,5;2;3\n"))[::500] == [[1250, 2, 3], [0.5, 2, 3]]


def test_memory_does_not_grow_with_the_rows(tmp_path, rng):
    def peak(count):
        np.savetxt(path := tmp_path / "a.csv", values := rng.normal(size=(count, 20)), delimiter=",")
        tracemalloc.start()
        column = SourceReader([ModelInput("x", np.dtype("f"), ("N", 20))]).read(path, "the data").columns["x"]
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (column.length, column.read(count - 1).tolist()) == (count, values[-1].tolist())
        return most

    assert peak(10_000) < 1.5 * peak(500)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "".join(json.dumps({"text": text, "label": 1}) + "\n" for text in ("a", "", None, "b"))),
        ("a.csv", "text,label\na,1\n,0\n ,1\nb,1\n"),
    ],
)
def test_an_empty_text_keeps_its_place(name, content, write):
    assert read(write(content, name), "N,1", "string") == [["a"], [""], [""], ["b"]]


def test_a_text_without_tokens_is_one_padding_token(write, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "good": 1}, "?")).save(str(tmp_path / "tokenizer.json"))
    model = build("(int64[N,T] input_ids) => (int64[N,T] y) { y = Identity(input_ids) }")
    path = write('{"text": ""}\n{"text": "good"}\n', "a.jsonl")
    assert bittrue.run(model, path, tokenizer=tmp_path)["y"].tolist() == [[0], [1]]


def test_a_null_label_leaves_the_others(write):
    path = write('{"text": "a", "label": 2}\n{"text": "b", "label": null}\n{"text": "c", "label": 0}\n', "a.jsonl")
    table = SourceReader([ModelInput("x", np.dtype(str), ("N", 1))]).read(path, "the data")
    assert table.labels.tolist() == [2, -100, 0]


def test_samples_without_a_label_do_not_count_in_the_accuracy(write):
    path = write("a,b,c,label\n9,0,0,\n9,0,0,0\n0,9,0,1\n0,0,9,NA\n0,0,9,2\n0,0,9,1\n")
    summary = bittrue.quantize(CLASSIFIER, path, effort="fast").summary
    assert summary.accuracy.float_top1 == 0.75
    assert any("2 of the 6 samples" in text for text in summary.warnings)
    assert bittrue.tune(CLASSIFIER, path, path, effort="fast", max_trials=1).summary.tuning.baseline == 0.75


def test_a_label_file_names_the_files_in_any_column(write, tmp_path):
    path, files = write("id,label,file\n0,5,1.png\n1,7,0.png\n"), [tmp_path / "0.png", tmp_path / "1.png"]
    assert given_labels(path, files, 2, None).tolist() == [7, 5]
