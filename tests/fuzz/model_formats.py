"""Models, nnpackages and TZA archives."""

import io
import json
import shutil
import zipfile
from functools import cache

import numpy as np
from builder import Builder
from circle_schema import circle
from fuzz.cases import Format, edge, mutate_bytes, overwritten
from fuzz.text_mutations import TEXT, change_json
from jaxrt.converters import convert, oidn, read_tza, write_tza
from jaxrt.converters.kinds import kind_of
from jaxrt.converters.tza import read_archive
from jaxrt.converters.weights import with_weights
from model_files import manifest, model_files, network, pack, unpack, zipped

import jaxrt
from jaxrt import limits
from jaxrt.circle import read_graph, serialize_graph
from jaxrt.cli.commands.info import model_facts, model_lines
from jaxrt.graph import Usage

_NUMBERS = [-(2**31), -129, -2, -1, 0, 1, 2, 3, 4, 5, 7, 9, 127, 128, 255, 30_000, 2**24, 2**31 - 1]
_FLOATS = [0.0, -1.0, 1e-45, 3e38, float("inf"), float("nan")]
_NAMES = [b"", b"\x1b[2J\n", b"\xff\xfe", "\u202e".encode(), b"\0", b"Erf"]
_PATHS = [
    "../m.circle",
    "/m.circle",
    "C:\\m.circle",
    "..\\m.circle",
    ".",
    "metadata",
    "a\0b",
    "\ud800",
    "a" * 999,
]


def _fields(value):
    """(holder, key) for everything in an unpacked model."""
    holder = vars(value) if hasattr(value, "__dict__") else value
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        if holder[key] is not None:
            yield holder, key
        if isinstance(holder[key], list) or hasattr(holder[key], "__dict__"):
            yield from _fields(holder[key])


def _changed(value, rng):
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([value + 1, value - 1, rng.randrange(210), rng.choice(_NUMBERS)])
        case float():
            return rng.choice(_FLOATS)
        case bytes():
            return rng.choice(_NAMES)
        case np.ndarray() if value.size and rng.random() < 0.7:
            value = value.copy()
            new = np.array(rng.choice(_FLOATS if value.dtype.kind == "f" else _NUMBERS))
            value[rng.randrange(value.size)] = new.astype(value.dtype)
            return value
        case np.ndarray():
            return rng.choice([value[1:], value[::-1].copy(), np.tile(value, rng.choice([2, 40])), None])
        case list():
            return rng.choice([value[1:], value[:-1], value[::-1], value * 2, None])
    return None


def change_field(content, rng):
    """A sound flatbuffer that holds a wrong value."""
    while True:
        model = unpack(content)
        for _ in range(rng.choice([1, 1, 2, 4])):
            holder, key = rng.choice(list(_fields(model)))
            holder[key] = _changed(holder[key], rng)
        try:
            return pack(model, content[4:8])
        except (TypeError, AttributeError):  # the schema cannot hold that value
            continue


def change_operator(content, rng):
    """Any operator of the schema, on operands that were meant for another."""
    model = unpack(content)
    code, kinds = rng.choice(model.operatorCodes), vars(circle.BuiltinOperator.BuiltinOperator)
    code.builtinCode = rng.choice([number for number in kinds.values() if isinstance(number, int)])
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    return pack(model, content[4:8])


def _load_describe_save(path):
    model = jaxrt.load(path)
    repr(model)
    for tensor in (tensor for subgraph in model.graph.subgraphs for tensor in subgraph.tensors):
        if tensor.usage is Usage.CONSTANT and tensor.type.is_numeric:
            assert tensor.data.shape == tensor.shape
    saved = serialize_graph(model.graph, tflite=path.stat().st_size % 3 == 0)
    try:
        again = read_graph(saved)
    except jaxrt.ModelError as error:
        raise AssertionError("what was saved does not load") from error
    assert [t.shape for t in again.tensors] == [t.shape for t in model.graph.tensors]
    facts = model_facts(str(path))
    json.dumps(facts, allow_nan=False)
    assert "".join(model_lines(facts)).isprintable()


def _run(path):
    # A damaged size or bound below the default limits cannot be told from a large model.
    with limits.overridden({"tensor_bytes": 1 << 24, "loop_iterations": 10_000}):
        model = jaxrt.load(path)
        model(*(np.ones([abs(size) for size in t.signature], t.dtype) for t in model.inputs))


def _packages(_folder):
    model = serialize_graph(network())
    return [
        zipped({"metadata/MANIFEST": manifest("m.circle"), "m.circle": model}, zipfile.ZIP_STORED),
        zipped({"p/": "", "p/metadata/MANIFEST": manifest("a/m.circle", "b"), "p/a/m.circle": model}),
    ]


def change_member(content, rng):
    """Under a sound checksum."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice(list(members))
    if rng.random() < 0.2:
        members[rng.choice(_PATHS).encode(errors="replace").decode()] = members.pop(name)
    elif name.endswith("MANIFEST"):
        members[name] = rng.choice([change_json, change_path, mutate_bytes])(members[name], rng)
    else:
        members[name] = mutate_bytes(members[name], rng)
    return zipped(members, rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2]))


def change_path(_content, rng):
    return manifest(rng.choice(_PATHS))


def change_zip_header(content, rng):
    headers = [i for i in range(len(content)) if content[i : i + 2] == b"PK"]
    return overwritten(content, rng.choice(headers) + 2 * rng.randrange(2, 23), edge(rng, rng.choice([2, 4])))


def _read_package(path):
    kind_of(path)
    jaxrt.load(path)


def _manifests(folder):
    (folder / "package" / "metadata").mkdir(parents=True, exist_ok=True)
    (folder / "package" / "m.circle").write_bytes(serialize_graph(network()))
    return [manifest("m.circle"), manifest("./m.circle", "other.tflite").decode().encode("utf-8-sig")]


def _read_folder(path):
    shutil.copyfile(path, path.parent / "package" / "metadata" / "MANIFEST")
    jaxrt.load(path.parent / "package")


@cache
def _weighted():
    b = Builder()
    inputs = [b.input((1, 2, 2, 2)), b.constant(np.ones((3, 1, 1, 2), "f2"), name="w"), None]
    return b.model(b.op("CONV_2D", inputs, "Conv2DOptions", stride_h=1, stride_w=1))


def _archives(folder):
    denoiser = {}
    for name in oidn.TOPOLOGIES["four-level"].names:
        joins = name.startswith("dec") and name.endswith("a.weight")
        denoiser[name] = np.ones((1, 1 + joins, 3, 3) if name.endswith("weight") else 1, np.float16)
    odd = {"é": np.int8([1, 2]), "none": np.zeros((0, 2), np.uint8), "one": np.float32(1)}
    seeds = []
    for tensors in (denoiser, odd, {"w": np.ones((3, 2, 1, 1), np.float32)}):
        for version in (1, 2):
            write_tza(tensors, folder / "seed.tza", version=version)
            seeds.append((folder / "seed.tza").read_bytes())
    return seeds


def _read_archive(path):
    kind_of(path)
    archive = read_archive(path)
    if len(archive) > 10:
        serialize_graph(oidn.unet(archive))
    elif "w" in archive:
        serialize_graph(with_weights(_weighted(), archive).graph)
    else:
        convert(path, path.with_name("copy.tza"))
        assert list(read_tza(path.with_name("copy.tza"))) == list(archive)


_MODEL_CHANGES = [change_field, change_field, change_field, change_operator]
FORMATS = [
    Format("model", ".circle", lambda _: model_files(), _load_describe_save, _MODEL_CHANGES, share=2),
    Format("model-run", ".circle", lambda _: model_files(), _run, _MODEL_CHANGES, share=0.3),
    Format("nnpackage", ".zip", _packages, _read_package, [change_member, change_zip_header]),
    Format("manifest", ".json", _manifests, _read_folder, [*TEXT, change_json, change_path], share=0.3),
    Format("tza", ".tza", _archives, _read_archive),
]
