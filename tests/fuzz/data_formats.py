"""Input records, ranges, labels and configuration files."""

import io
import json
import struct
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest import mock

import click
import h5py
import imagecodecs
import numpy as np
from builder import Builder
from fuzz import hdf5_mutations
from fuzz.cases import Format
from fuzz.text_mutations import TEXT, change_archive, change_json, change_npy
from jaxrt.converters.kinds import kind_of
from PIL import Image
from range_tables import mixed_graph, ranges_for, write_plainly

from jaxrt import DataError, DataOptions, Ranges
from jaxrt.calibration.checkpoint import file_format as checkpoint_file
from jaxrt.cli.commands.ranges_info import ranges_facts, ranges_lines
from jaxrt.cli.one import one_quantize
from jaxrt.cli.one.ini import configured
from jaxrt.data.formats import hdf5
from jaxrt.data.labels import read_labels
from jaxrt.pipelines.records import open_records
from jaxrt.quantization.settings import read_config
from jaxrt.ranges.channels import Channels
from jaxrt.ranges.embedding import embed_graph
from jaxrt.ranges.estimators import Estimator
from jaxrt.ranges.histograms import Histogram

_GRAPH = mixed_graph()
_VALUES = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
_IDS = np.arange(8).reshape(4, 2)


@cache
def _model(*inputs):
    b = Builder()
    return b.model(*(b.input(shape, dtype, name) for name, shape, dtype in inputs))


def _records(path, *inputs, into=None, **options):
    model, found = _model(*inputs), [] if into is None else into
    for record in open_records(path, model, DataOptions(**options)):
        for array, tensor in zip(record, model.inputs, strict=True):
            assert array.dtype == tensor.dtype and tensor.accepts_shape(array.shape)
        found.append([array.tobytes() for array in record])


def _two_inputs(path, into=None):
    _records(path, ("a", (1, -1, 3), "f4"), ("b", (1, 2), "i8"), into=into)


def _hdf5(path):
    """Our own copying and unpacking must give the library's numbers, wherever that gives any."""
    quick, slow, failure = [], [], None
    try:
        _two_inputs(path, quick)
    except DataError as error:
        failure = error
    with suppress(DataError), mock.patch.object(hdf5, "FastPath", return_value=None):
        if quick:
            _two_inputs(path, slow)
    assert quick[: len(slow)] == slow
    if slow and h5py.is_hdf5(path):
        with suppress(OSError), h5py.File(path) as file, np.errstate(all="ignore"):
            for r, record in enumerate(slow):
                for i, dtype in enumerate(("f4", "i8")):
                    stored = file[f"value/{r}/{i}"][()]
                    assert record[i] in (stored.tobytes(), stored.real.astype(dtype).tobytes())
    if failure:
        raise failure


def _one_or_two_inputs(path):
    if path.read_bytes().startswith(b"PK"):
        return _two_inputs(path)
    return _records(path, ("a", (1, -1, -1), "f4"))


def _saved(save, *arguments, **named):
    save(image := io.BytesIO(), *arguments, **named)
    return image.getvalue()


def _write_hdf5(image, raw=False, libver=None, count=4, **storage):
    with h5py.File(image, "w", libver=libver) as file:
        for r in range(count):
            for i, array in enumerate((_VALUES[r % 4], _IDS[r % 4])):
                stored = array.reshape(-1).view(np.uint8) if raw else array
                file.create_dataset(f"value/{r}/{i}", data=stored, **storage)
        if raw:
            file["value"].attrs["rawData"] = "1"
            file["value/0"].attrs["desc"] = "first"


def _write_rarities(image):
    """Soft links, a shared type, and links that are messages of a header without a checksum."""
    with h5py.File(image, "w", userblock_size=512) as file:
        file["type"] = np.dtype("f4")
        file.create_dataset("value/0/0", data=_VALUES.reshape(-1, 3), dtype=file["type"])
        file["value/0/1"] = _IDS[0]
        file["value/1/0"] = _VALUES[1]
        file["value/1/1"], file["value/2"] = h5py.SoftLink("/value/0/1"), h5py.SoftLink("0")
        for group in ("value", "value/1"):
            file[f"{group}/gone"] = h5py.ExternalLink("absent.h5", "/")
            del file[f"{group}/gone"]


def hdf5_seeds(_folder):
    packed = {"compression": "gzip", "shuffle": True}
    kinds = [
        {},
        {"raw": True, "count": 9},
        {"count": 2, **packed},
        {"count": 2, "compression": "lzf", "fletcher32": True},
        {"count": 1, "scaleoffset": 0},
        {"count": 1, "compression": "lzf", "chunks": True, "shuffle": True},
        {"count": 1, "fletcher32": True, "chunks": True, "track_order": True},
        {"libver": "latest", "count": 9},
        {"libver": "latest", "count": 2, **packed},
    ]
    return [_saved(_write_rarities), *(_saved(_write_hdf5, **kind) for kind in kinds)]


def _stacked_seeds(_folder):
    def write(image, **storage):
        with h5py.File(image, "w") as file:
            file.create_dataset("a", data=_VALUES, **storage)
            file.create_dataset("b", data=_IDS, **storage)

    return [_saved(write, compression=packing) for packing in (None, "gzip", "lzf")]


def _deep_image_seeds(_folder):
    pixels = np.arange(48, dtype=np.uint16).reshape(4, 4, 3) * 1000
    return [
        imagecodecs.png_encode(pixels),
        imagecodecs.tiff_encode(pixels),
        b"P6 4 4 65535\n" + pixels.tobytes(),
    ]


def _numpy_seeds(_folder):
    return [
        _saved(np.save, _VALUES),
        _saved(np.save, np.asfortranarray(_VALUES.astype(">f8"))),
        _saved(np.savez, _VALUES, _IDS),
        _saved(np.savez_compressed, a=np.asfortranarray(_VALUES), b=_IDS),
    ]


def _record_file_seeds(_folder):
    texts = [b"0.5 1 2\n3e0 4 -5\n", b"# note\r\nx,y,z\r\n0.5,1,2\r\n3,4,0x1p2\r\n", "1;2;3".encode("utf-16")]
    return [*texts, _VALUES[0].tobytes(), _saved(np.save, _VALUES[0])]


def _record_file(path):
    path.with_name("list").write_text(path.name)
    for dtype in ("f4", "i4"):
        with suppress(DataError):
            _records(path.with_name("list"), ("a", (1, -1, 3), dtype))
    _records(path.with_name("list"), ("a", (1, -1, 3), "f4"))


def _write_named_files(folder):
    for name, array in (("a", _VALUES[0]), ("b", _IDS[0])):
        array.tofile(folder / f"{name}.bin")
        array.tofile(folder / f"my {name}")
        np.save(folder / f"{name}.npy", array)
        np.savetxt(folder / f"{name}.txt", array, "%d")
    np.savez(folder / "both.npz", _VALUES[0], _IDS[0])


def _list_seeds(folder):
    _write_named_files(folder)
    text = 'a.bin b.bin\n"my a" b.npy\n# note\n\nmy a my b\nboth.npz\n'
    return [text.encode(), text.encode("utf-16"), b"b,a\r\nb.txt,a.npy\r\n.\\b.bin;'a.txt'\r\n"]


def _csv_seeds(folder):
    _write_named_files(folder)
    return [
        b"0, 0, a.txt\n0, 1, b.txt\n1, 1, b.txt\n1, 0, a.npy\n",
        b'\xef\xbb\xbffile;pass id;binding id\r\n"a.txt";1.0;0\r\n# note\r\nb.txt;1E+00;1\r\n',
    ]


def _image_seeds(_folder):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 5, 3), np.uint8)
    images = [
        (Image.fromarray(pixels), kind) for kind in ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
    ]
    images.append((Image.fromarray(pixels[..., 0].astype(np.uint16)), "PNG"))
    exif = Image.Exif()
    exif[0x0112] = 6  # turned by a quarter
    return [_saved(image.save, kind, exif=exif.tobytes()) for image, kind in images]


def _image(path):
    _records(path, ("a", (1, 5, 5, 3), "f4"), scale=1, crop=True)


def minmax_seeds(folder):
    path, ranges = folder / "seed.h5", ranges_for(_GRAPH, runs=2)
    width = len(ranges.columns)
    detailed = replace(
        ranges,
        histograms=(Histogram(np.int32([-8100, 0, 8100]), np.int64([3, 1, 4])),) * width,
        channel_extremes=(Channels(*np.float32([[-1, 0], [1, 2]]), *np.int64([[0, 1], [1, 0]])),) * width,
        total_records=4,
        skipped={2: "it is cut short"},
    )
    pairs = {f"model_0/subg_0/{name}": (-1, 2) for name in ("input_0", "op_0", "op_1")}
    seeds = []

    def add_names():
        with h5py.File(path, "r+") as file:
            file.create_group("name/model_0/subg_0").attrs.update(input_0="x", op_0=np.bytes_("scaled"))

    def drop_table():
        with h5py.File(path, "r+") as file:
            del file["jaxrt"]

    for step in (
        lambda: detailed.save(path, runs=False),
        lambda: ranges.save(path),
        lambda: write_plainly(path, {2: pairs}, mode="r+"),
        drop_table,
        lambda: write_plainly(path, {0: pairs, 1: pairs}, ">f8"),
        add_names,
    ):
        step()
        seeds.append(path.read_bytes())
    return seeds


def _dump_seeds(folder):
    ranges_for(_GRAPH, runs=3).save(folder / "seed.bin")
    content = (folder / "seed.bin").read_bytes()
    return [content, np.frombuffer(content, "<u4").byteswap().tobytes()]


def _ranges(path):
    """What `convert`, `info`, `merge` and `embed` do with them."""
    with suppress(DataError):
        kind_of(path)
    ranges = Ranges.load(path)
    facts = ranges_facts(ranges)
    assert "".join(ranges_lines(facts)).isprintable() and json.dumps(facts, allow_nan=False)
    merged = Ranges.merge(ranges, ranges, renumber=True, allow_missing=True, allow_repeats=True)
    merged.save(path.with_name("out.bin"))
    ranges = Ranges.merge(ranges, allow_missing=True)
    embed_graph(_GRAPH, ranges, Estimator("value_percentile" if ranges.histograms else "percentile"))


def _label_seeds(_folder):
    return [
        b"0\n2\n1.0\n",
        b"# set\nid,label\n0,3\n1,4\n",
        _saved(np.save, np.arange(5)),
        _saved(np.save, np.ones((3, 1), "f")),
    ]


def _json_seeds(_folder):
    layers = [
        {"name": "scaled", "dtype": "int16", "granularity": "channel"},
        {"names": ["left"], "dtype": "uint8", "alternate": {"other": ["absent"]}},
    ]
    root = {"default_quantization_dtype": "uint8", "default_granularity": "layer", "layers": layers}
    return [json.dumps(root, indent=1).encode()]


def _ini_seeds(_folder):
    start = "[onecc]\none-quantize=True\n[one-quantize]\ninput_path=in.circle\noutput_path = out.circle\n"
    return [
        f"{start}quantized_dtype: int16 ; note\nsave_min_max=True\n[Environment]\nFUZZED=1\n".encode(),
        f"[DEFAULT]\nx=1\n{start}force_quantparam=True\ntensor_name=t\nscale=%(x)s\nzero_point=0\n".encode(),
    ]


def _ini(path):
    """All that one-quantize does with it before it runs the steps."""
    options = dict.fromkeys(one_quantize._VALUES) | dict.fromkeys(one_quantize._SWITCHES, False)
    options |= dict.fromkeys(one_quantize._LISTS, ())
    with configured(options, str(path), "one-quantize"):
        try:
            one_quantize._check_usage(options, str(path))
        except click.UsageError as error:
            raise DataError(error.message) from error
        one_quantize._steps(options, path.parent)


def _checkpoint_seeds(_folder):
    return [path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("fixtures/calibration-v*"))]


def _change_frame(content, rng):
    """Another value in a frame's JSON, under a checksum that is right."""
    start, frames = len(checkpoint_file.MAGIC) + 4, []
    head, content = content[:start], content[start:]
    while content:
        text, arrays, _ = struct.unpack_from("<QQI", content)
        frames.append([content[20 : 20 + text], content[20 + text : 20 + text + arrays]])
        content = content[20 + text + arrays :]
    frame = rng.choice(frames)
    frame[0] = change_json(frame[0], rng)
    return head + b"".join(struct.pack("<QQI", len(t), len(a), zlib.crc32(t + a)) + t + a for t, a in frames)


FORMATS = [
    Format("hdf5", ".h5", hdf5_seeds, _hdf5, hdf5_mutations.MUTATIONS, share=2),
    Format("stacked-hdf5", ".h5", _stacked_seeds, _two_inputs, hdf5_mutations.MUTATIONS, share=0.5),
    Format("minmax-hdf5", ".h5", minmax_seeds, _ranges, hdf5_mutations.MUTATIONS, share=1.5),
    Format("minmax-bin", ".bin", _dump_seeds, _ranges, share=0.5),
    Format("numpy", ".npy", _numpy_seeds, _one_or_two_inputs, [change_npy, change_archive]),
    Format("list", ".txt", _list_seeds, _two_inputs, TEXT),
    Format("csv", ".csv", _csv_seeds, _two_inputs, TEXT),
    Format("record-file", ".txt", _record_file_seeds, _record_file, [change_npy]),
    Format("image", ".png", _image_seeds, _image),
    Format("deep-image", ".png", _deep_image_seeds, _image, share=0.5),
    Format("labels", ".txt", _label_seeds, read_labels, [change_npy], share=0.5),
    Format("json", ".json", _json_seeds, lambda path: read_config(path).layers_for(_GRAPH), [change_json]),
    Format("checkpoint", ".bin", _checkpoint_seeds, checkpoint_file.read_checkpoint, [_change_frame], 0.5),
    Format("ini", ".cfg", _ini_seeds, _ini, TEXT),
]
