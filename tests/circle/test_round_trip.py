import io
import json
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as tflite
from builder import Builder, litert
from circle_schema import circle
from model_files import pack, unpack

import jaxrt
from jaxrt.circle import parse_graph, read_graph, serialize_graph, writer
from jaxrt.graph import Metadata, Quantization, Signature, TensorType, Usage

SHARED = Path(__file__).parents[3] / "shared" / "data"
WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


def fields(value):
    """The schema's own view of a file. An absent vector and an empty one are the same."""
    if hasattr(value, "__dict__"):
        return {name: fields(field) for name, field in vars(value).items()}
    if isinstance(value, np.ndarray):
        return (value.dtype.str, value.tobytes()) if value.size else None
    return [fields(item) for item in value] or None if isinstance(value, list) else value


def dense(**graph_fields):
    b = Builder()
    x = b.input((-1, 4), name="x")
    return b.graph(b.op("FULLY_CONNECTED", [x, WEIGHTS, None], "FullyConnectedOptions"), **graph_fields)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference models")
def test_every_reference_model_survives_field_by_field():
    paths = sorted(SHARED.rglob("model.circle"))
    assert len(paths) > 500
    for path in paths:
        assert fields(unpack(serialize_graph(read_graph(path)))) == fields(unpack(path.read_bytes())), path


def test_what_jaxrt_cannot_run_or_does_not_use_survives(tmp_path):
    b = Builder()
    table = Quantization((0.5, 2.0), (1, -(2**40)), (-1.0,), (1.0,), 1, "MXQuantization", {"axis": 1})
    x = b.constant(np.ones((1, 2), np.float32), name="caf\udce9 \x1b[2J", shape_signature=(-1, 2))
    b.inputs.append(x)
    y = b.op("RUN_MODEL", [x, None], "RunModelOptions", location="other.circle", signature="main")
    z = b.tensor((1, 2), TensorType.MXINT8, name="y", quantization=table, has_rank=True)
    b.op("CUSTOM:Mine", [y], out=z, custom_options=b"\x00\xff", version=3)
    note = np.frombuffer(b"hello", np.uint8)
    graph = b.graph(
        z, signatures=(Signature("key", 0, (("in", x),), (("out", z),)),), metadata=(Metadata("note", note),)
    )
    original = unpack(serialize_graph(graph))
    original.buffers.append(circle.Buffer.BufferT())
    original.buffers[-1].data = note  # a buffer and an operator code that nothing refers to
    original.operatorCodes.append(circle.OperatorCode.OperatorCodeT())
    original.subgraphs[0].debugMetadataIndex = 7
    contents = pack(original)

    model = jaxrt.load(contents)
    model.save(tmp_path / "saved.circle")
    assert fields(unpack((tmp_path / "saved.circle").read_bytes())) == fields(unpack(contents))
    assert model.inputs[0].usage is Usage.INPUT
    assert model.inputs[0].data.tolist() == [[1, 1]]
    assert model.outputs[0].quantization == table
    assert original.subgraphs[0].tensors[x].name == b"caf\xe9 \x1b[2J"
    assert original.subgraphs[0].operators[0].builtinOptions.location == b"other.circle"


@pytest.mark.parametrize(
    ("short", "full", "kind"),
    [(-2, 0, "INSTANCE_NORM"), (9, 0, "FULLY_CONNECTED"), (127, 150, "GELU"), (127, 999, "BUILTIN_999")],
)
def test_operator_codes_follow_circles_rule(short, full, kind):
    model = unpack(serialize_graph(dense()))
    model.operatorCodes[0].deprecatedBuiltinCode, model.operatorCodes[0].builtinCode = short, full
    graph = parse_graph(pack(model))
    assert graph.operators[0].kind == kind
    saved = unpack(serialize_graph(graph)).operatorCodes[0]
    assert (saved.deprecatedBuiltinCode, saved.builtinCode) == (short, full or short)


def test_weights_are_aligned_and_read_only(tmp_path):
    jaxrt.Model(dense()).save(tmp_path / "m.circle")
    model = jaxrt.load(tmp_path / "m.circle")
    data = model.graph.tensors[1].data
    assert data.ctypes.data % 16 == 0 and not data.flags.writeable
    model.with_params({"t1": -WEIGHTS}).save(tmp_path / "m.circle")
    np.testing.assert_array_equal(data, WEIGHTS)


def test_large_weights_go_behind_the_flatbuffer(monkeypatch):
    monkeypatch.setattr(writer, "INLINE_LIMIT", 10)
    contents = serialize_graph(dense())
    buffer = unpack(contents).buffers[1]
    assert buffer.data is None and buffer.offset % 64 == 0
    assert contents[buffer.offset :][: buffer.size] == WEIGHTS.tobytes()
    np.testing.assert_array_equal(parse_graph(contents).tensors[1].data, WEIGHTS)
    x = np.ones((2, 4), np.float32)
    np.testing.assert_array_equal(litert(dense(), x)[0], x @ WEIGHTS.T)
    with pytest.raises(jaxrt.ModelError, match="truncated"):
        parse_graph(contents[:-20])


def test_slots_and_codes_that_differ_in_tflite():
    b = Builder()
    graph = b.graph(b.constant([1, 15, 7], TensorType.UINT4))
    graph = replace(graph, subgraphs=(replace(graph.subgraphs[0], debug_metadata_index=4, data_format=1),))
    contents = serialize_graph(graph, tflite=True)
    theirs = tflite.ModelT.InitFromPackedBuf(contents)
    assert (theirs.version, theirs.subgraphs[0].debugMetadataIndex) == (3, 4)
    assert theirs.subgraphs[0].tensors[0].type == tflite.TensorType.UINT4
    assert theirs.buffers[1].data.tolist() == [0xF1, 0x07]
    back = parse_graph(contents)
    assert (back.subgraphs[0].debug_metadata_index, back.tensors[0].data.tolist()) == (4, [1, 15, 7])
    assert parse_graph(serialize_graph(graph)).subgraphs[0].data_format == 1


def test_a_circle_operator_is_refused_in_tflite_and_nothing_is_written(tmp_path):
    b = Builder()
    model = b.model(b.op("RMS_NORM", [b.input((1, 1, 2)), np.ones(2, np.float32)], "RmsNormOptions"))
    (tmp_path / "m.tflite").write_bytes(b"earlier")
    with pytest.raises(jaxrt.UnsupportedError, match="RMS_NORM"):
        model.save(tmp_path / "m.tflite")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


def test_label_files_appended_to_a_model_survive():
    file = io.BytesIO(serialize_graph(dense(), tflite=True))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog")
    saved = serialize_graph(parse_graph(file.getvalue()))
    assert zipfile.ZipFile(io.BytesIO(saved)).read("labels.txt") == b"cat\ndog"


@pytest.mark.parametrize("prefix", [None, "", "package/"])
def test_an_nnpackage_gives_its_default_model(tmp_path, prefix):
    members = {
        "metadata/MANIFEST": json.dumps({"models": ["b.circle", "a.circle"]}).encode(),
        "a.circle": serialize_graph(dense(description="a")),
        "b.circle": serialize_graph(dense(description="b")),
    }
    if prefix is None:
        (tmp_path / "p" / "metadata").mkdir(parents=True)
        for name, contents in members.items():
            (tmp_path / "p" / name).write_bytes(contents)
    else:
        with zipfile.ZipFile(tmp_path / "p", "w") as archive:
            for name, contents in members.items():
                archive.writestr(prefix + name, contents)
    assert jaxrt.load(tmp_path / "p").graph.description == "b"


def test_a_manifest_cannot_leave_its_package(tmp_path):
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata" / "MANIFEST").write_text('{"models": ["../m.circle"]}')
    with pytest.raises(jaxrt.ModelError, match="outside the package"):
        jaxrt.load(tmp_path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"\x89HDF\r\n\x1a\n", "HDF5"),
        (b"version https://git-lfs", "LFS"),
        (b"some other file", "CIR0 or TFL3"),
        (struct.pack("<I4s", 1000, b"CIR0"), "truncated"),
    ],
)
def test_other_files_are_named(tmp_path, contents, message):
    (tmp_path / "m").write_bytes(contents)
    with pytest.raises(jaxrt.ModelError, match=message):
        jaxrt.load(tmp_path / "m")


def test_damaged_bytes_load_or_give_our_error():
    contents, random, refused = serialize_graph(dense()), np.random.default_rng(0), 0
    for _ in range(1000):
        damaged = bytearray(contents)
        for position in random.integers(len(contents), size=2):
            damaged[position] = random.integers(256)
        try:
            serialize_graph(read_graph(damaged))
        except jaxrt.JaxrtError:
            refused += 1
    assert 100 < refused < 1000
