"""The user's own pipeline gives the calibration data."""

import shutil
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from support import normal, session, small_cnn
from tiny_folders import text_encoder, write_folder

import bittrue


def test_calls_are_data_however_the_session_was_made(project):
    path, data = project / "model.onnx", normal(20, 1, 3, 8, 8)
    shutil.copy(path, project / "copy.onnx")
    wanted = bittrue.quantize(path, data[:, 0], effort="fast").formats()
    for source in (str(path), str(project / "copy.onnx"), path.read_bytes()):
        runner, buffer, plain = session(source), data[0].copy(), onnxruntime.InferenceSession.run
        with bittrue.capture() as calls:
            for sample in data[:10]:
                buffer[:] = sample  # one that is used again must have been copied
                runner.run(None, {"x": buffer})
            for sample in data[10:15]:
                runner.run(None, input_feed={"x": sample.tolist()})
            for sample in data[15:]:
                runner.run_with_ort_values(["y"], {"x": onnxruntime.OrtValue.ortvalue_from_numpy(sample)})
            with pytest.raises(Exception, match="INVALID_ARGUMENT"):
                runner.run(None, {"x": data[0, 0]})
            assert bittrue.quantize(path, calls[path], effort="fast").formats() == wanted
        runner.run(None, {"x": buffer})
        assert len(calls[path]) == 20  # neither the call that failed, nor ours, nor the one after the block
        assert onnxruntime.InferenceSession.run is plain


def test_many_calls_are_drawn_evenly_in_bounded_memory(project):
    runner = session(str(project / "model.onnx"))
    with bittrue.capture() as calls:
        tracemalloc.start()
        for number in range(1500):
            runner.run(None, {"x": np.full((8, 3, 8, 8), number, np.float32)})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1 << 20  # a ninth of all calls
    echo = small_cnn()
    echo.graph.output.append(echo.graph.input[0])
    numbers = bittrue.run(echo, calls[project / "model.onnx"])["x"].reshape(256, -1)[:, 0]
    assert len(set(numbers)) == 256
    assert np.histogram(numbers, 3, (0, 1500))[0].min() > 60


def test_a_capture_serves_a_folder_and_names_what_it_missed(tmp_path):
    write_folder(tmp_path, {"a.onnx": small_cnn(), "b.onnx": text_encoder()})
    with bittrue.capture() as calls:
        session(str(tmp_path / "a.onnx")).run(None, {"x": normal(4, 3, 8, 8)})
    files = bittrue.quantize(tmp_path, calls, effort="fast").files
    assert files["a.onnx"].summary.samples.calibration == 1
    assert "No call of" in files["b.onnx"].summary.warnings[0]
    with pytest.raises(bittrue.InputError, match=r"These ran: .*a\.onnx"):
        calls[tmp_path / "b.onnx"]
    with pytest.raises(bittrue.InputError, match="do not feed"):
        bittrue.quantize(onnx.load(tmp_path / "b.onnx"), calls[tmp_path / "a.onnx"])
