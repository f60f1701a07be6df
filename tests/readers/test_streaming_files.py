"""TFLite files that keep state: variables, the fused LSTM and the SVDF. The oracles are the two interpreters."""

import numpy as np
import pytest
from devices import as_c, differing, needs_compiler, on_litert, on_micro, program_of
from support import CORPUS, needs_corpus, normal, sqnr, weights
from tflite_nets import RELU, Net, averager, lstm, variable

import bittrue
from bittrue._readers.models import read_model
from bittrue._tflite.objects import pack, unpack


def svdf(rank):
    net, filters = Net(), 4 * rank
    row = net.op("RESHAPE", [net.x, [1, 168]], (1, 168))
    inputs = [row, weights(168, filters).T.copy(), weights(filters, 5), weights(4), variable(net, 1, 5 * filters)]
    net.op("SVDF", inputs, (1, 4), "SVDF", rank=rank, fusedActivationFunction=RELU)
    return net


STREAMS = {
    "variable that starts from two": lambda: averager(2.0),
    "lstm": lambda: lstm(1),
    "svdf": lambda: svdf(1),
    "svdf of rank two": lambda: svdf(2),
}
FRAMES = normal(64, 7, 6, 3) + np.float32(0.5)


def real(result, codes):
    return program_of(result).outputs[0].tensor.qparams.dequantize(codes)


def codes_of(result, frames):
    return program_of(result).inputs[0].tensor.qparams.quantize(frames)


@needs_compiler
@pytest.mark.parametrize("name", STREAMS)
@pytest.mark.usefixtures("builds_own_c")
def test_a_stream_is_judged_and_written_with_its_state(name, tmp_path):
    source, file, fresh = STREAMS[name]().save(tmp_path / "float.tflite"), tmp_path / "model.tflite", FRAMES[::-1]
    result = bittrue.quantize(source, FRAMES, eval=fresh, target="tflite-micro", effort="fast")
    result.export(file)
    assert result.summary.verified_by == "file"
    result.export(tmp_path / "model.c")
    (wanted,), codes = on_litert(source.read_bytes(), [fresh]), codes_of(result, fresh)
    found = on_micro(file.read_bytes(), [codes])
    assert differing(found, as_c(tmp_path / "model.c", [codes])) == 0
    assert differing(found, bittrue.run(file, fresh).values()) == 0
    (told,) = result.summary.outputs.values()
    assert told.sqnr_db == pytest.approx(sqnr(wanted, real(result, found[0])), abs=0.05)
    assert told.sqnr_db > 24


@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_held_out_frames_are_reached_with_the_state_that_leads_to_them(target, tmp_path):
    source = averager(2.0).save(tmp_path / "float.tflite")
    result = bittrue.quantize(source, FRAMES, target=target, effort="fast", seed=1)
    # The loop rounds twice a frame and accumulates those errors. With exact arithmetic and the same two scales, that
    # alone leaves 26.5 dB. A stretch that started from the first state would have 4 dB or less.
    assert next(iter(result.summary.outputs.values())).sqnr_db > 25

    result.save(tmp_path / "run.bittrue")
    bittrue.load(tmp_path / "run.bittrue").export(file := tmp_path / "model.tflite")
    (wanted,), (found,) = on_litert(source.read_bytes(), [FRAMES[:3]]), bittrue.run(file, FRAMES[:3]).values()
    assert sqnr(wanted, real(result, found)) > 25
    assert bittrue.compare(source, file, FRAMES).to_dict()["outputs"][0]["sqnr_db"] > 25


@pytest.mark.parametrize(("target", "time_major"), [("litert", False), ("tflite-micro", True)])
def test_an_lstm_over_several_steps_takes_each_sample_by_itself(target, time_major, tmp_path):
    source = lstm(7, time_major=time_major).save(tmp_path / "float.tflite")
    wanted = np.stack([on_litert(source.read_bytes(), [frame[None]])[0].ravel() for frame in FRAMES[:4]])
    result = bittrue.quantize(source, FRAMES, eval=FRAMES[:4], target=target, effort="fast")
    result.export(file := tmp_path / "model.tflite")
    (found,) = bittrue.run(file, FRAMES[:4]).values()
    (told,) = result.summary.outputs.values()
    assert told.sqnr_db == pytest.approx(sqnr(wanted, real(result, found).reshape(4, -1)), abs=0.05)
    assert told.sqnr_db > 24
    assert result.summary.kernels.integer["Lstm"] == 1


@needs_compiler
@pytest.mark.parametrize("net", [lambda: averager(2.0), lambda: lstm(1), lambda: lstm(7)])
@pytest.mark.usefixtures("builds_own_c")
def test_an_integer_file_becomes_c_without_samples(net, tmp_path):
    first = bittrue.quantize(
        net().save(tmp_path / "float.tflite"), FRAMES, target="tflite-micro", effort="fast", weights="int8"
    )
    first.export(file := tmp_path / "integer.tflite")
    bittrue.quantize(file, target="tflite-micro").export(tmp_path / "model.c")
    codes = codes_of(first, FRAMES)
    assert differing(on_micro(file.read_bytes(), [codes]), as_c(tmp_path / "model.c", [codes])) == 0


def test_sixteen_bits_carry_an_lstm_through_variables(tmp_path):
    source = lstm(1).save(tmp_path / "float.tflite")
    result = bittrue.quantize(source, FRAMES, target="tflite-micro", activations="int16", effort="fast")
    (found,) = bittrue.run(result, FRAMES).values()
    assert sqnr(on_litert(source.read_bytes(), [FRAMES])[0], real(result, found)) > 32


def test_first_values_that_are_computed_are_refused(tmp_path):
    net = averager(0.0)
    net.graph = net.model.subgraphs[1]
    net.op("ABS", [[1.0]], (1,))
    with pytest.raises(bittrue.InputError, match="computes the first values of its variables, with ABS"):
        read_model(net.save(tmp_path / "float.tflite"))


@needs_corpus
@needs_compiler
@pytest.mark.parametrize("name", ["okay_nabu", "dtln_noise_suppression"])
@pytest.mark.usefixtures("builds_own_c")
def test_real_streaming_models_in_c_equal_tflite_micro(name, tmp_path, rng):
    model = unpack((CORPUS / f"models/devices/{name}.tflite").read_bytes())
    graph, source = model.subgraphs[0], tmp_path / "logits.tflite"
    while graph.tensors[graph.outputs[0]].quantization.scale[0] == 1 / 256:  # probabilities would mostly be zero
        graph.outputs, model.signatureDefs = graph.operators.pop().inputs, []
    source.write_bytes(pack(model))
    result = bittrue.quantize(source, target="tflite-micro")
    result.export(tmp_path / "model.c")
    shape = program_of(result).inputs[0].tensor.shape[1:]
    codes = (rng.integers(-128, 64, (100, *shape)).repeat(10, 0) + rng.integers(0, 64, (1000, *shape))).astype(np.int8)
    (wanted,) = on_micro(source.read_bytes(), [codes])
    assert len(np.unique(wanted)) > 20
    assert differing([wanted], as_c(tmp_path / "model.c", [codes])) == 0
