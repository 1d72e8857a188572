"""Each kind of damage that the HDF5 library alone spins on, crashes on, or reads as other numbers."""

import struct
import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from range_tables import chain_ranges, write_plainly

from jaxrt import DataError, Ranges, limits
from jaxrt.io.hdf5.guarded import open_root, reading
from jaxrt.ranges.formats import run_groups

VALUES = np.arange(64, dtype="f").reshape(1, 64)
FLOAT32 = struct.pack("<4BIHH4BI", 0x11, 0x20, 31, 0, 4, 0, 32, 23, 8, 0, 23, 127)
PAIR = "value/run_0/model_0/subg_0/op_0"


def number(content, position):
    return int.from_bytes(content[position : position + 8], "little")


def put(content, position, value, size=8):
    content[position : position + size] = value.to_bytes(size, "little")


def free_list_loop(content):
    heap = content.rindex(b"HEAP")
    free = number(content, heap + 16)
    put(content, number(content, heap + 24) + free, free)


def tree_in_itself(content):
    tree = content.rindex(b"TREE")
    put(content, tree + 5, 1, 1)
    put(content, tree + 32, tree)


def tree_beside_itself(content):
    put(content, content.rindex(b"TREE") + 16, content.rindex(b"TREE"))


def header_without_end(content):
    """Its fill value becomes a continuation into the messages that it is one of."""
    type = content.rindex(FLOAT32)
    first = content.rindex(b"\1\0\x28\0", 0, type)
    put(content, type - 8, 16, 2)
    put(content, type, first)
    put(content, type + 8, type + 24 - first)


def lost_last_name(content):
    """The table of /value says that it has one record, not two."""
    put(content, content.index(b"SNOD\1\0\2\0") + 6, 1, 2)


def in_last(pattern, offset, value, size=1):
    return lambda content: put(content, content.rindex(pattern) + offset, value, size)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (free_list_loop, "free space forms a loop"),
        (tree_in_itself, "tree is tangled"),
        (tree_beside_itself, "do not join up"),
        (header_without_end, "described twice"),
        (lost_last_name, "lost a name"),
        (in_last(b"HEAP", 8, 1 << 40, 8), "outside the file"),
        (in_last(b"SNOD", 8, 1 << 40, 8), "table is garbled"),
        (in_last(FLOAT32, 16, 126), "IEEE 754"),  # The library would double every value.
        (in_last(FLOAT32, 10, 0xFFFF, 2), "IEEE 754"),
        (in_last(FLOAT32[:4], 0, 0x10 + (31 << 80), 12), "size does not fit"),
        (in_last(struct.pack("<4Q", 1, 64, 1, 64), 8, 32), "size does not fit"),
        (in_last(b"\x08\0\x18\0\0\0\0\0\3\1", 10, 0, 8), "outside the file"),
        (in_last(b"\x08\0\x18\0\0\0\0\0\3\1", 10, 2**64 - 1, 8), "never written"),
    ],
)
def test_a_damaged_structure_is_refused(model_of, read, write_hdf5, spoil, message):
    content = bytearray(Path(write_hdf5([[VALUES]] * 2)).read_bytes())
    spoil(content)
    Path("data.h5").write_bytes(content)
    with pytest.raises(DataError, match=f"^'data.h5'.*({message})"):
        read("data.h5", model_of([1, -1]))


@pytest.mark.parametrize(("offset", "value"), [(16, 126), (-8, 3)], ids=["exponent bias", "array length"])
def test_a_damaged_type_inside_a_record_type_is_refused(offset, value):
    with h5py.File("x.h5", "w") as file:
        file["x"] = np.ones(2, [("count", "i8"), ("pair", "f4", 2)])
    content = bytearray(Path("x.h5").read_bytes())
    in_last(FLOAT32, offset, value)(content)
    Path("x.h5").write_bytes(content)
    with open_root("x.h5") as root, pytest.raises(DataError, match="may be damaged"), reading():
        root.child(b"x").values()


def test_a_file_cut_short_says_by_how_much(model_of, read, write_hdf5):
    whole = Path(write_hdf5([[VALUES]])).read_bytes()
    Path("data.h5").write_bytes(whole[:-1])
    with pytest.raises(DataError, match=f"it has {len(whole) - 1:,} of its {len(whole):,} bytes"):
        read("data.h5", model_of([1, 64]))


@pytest.mark.parametrize("offset", [0, 9])  # the message's kind, and its number of filters
def test_a_packed_chunk_is_not_taken_for_values(model_of, read, write_hdf5, offset):
    content = bytearray(Path(write_hdf5([[VALUES]], compression="gzip")).read_bytes())
    put(content, content.index(b"deflate") - 24 + offset, 0, 1)
    Path("data.h5").write_bytes(content)
    with pytest.raises(DataError, match="lost its filters"):
        read("data.h5", model_of([1, 64]))


@pytest.mark.skipif("szip" not in h5py.filters.encode, reason="this h5py has no szip")
def test_szip_never_divides_by_zero(model_of, read, write_hdf5):
    assert read(write_hdf5([[VALUES]], compression="szip"), model_of([1, 64])) == [[VALUES.tolist()]]
    whole = Path("data.h5").read_bytes()
    for settings in ((0, 32, 64), (8, 32, 0)):
        Path("data.h5").write_bytes(
            whole.replace(struct.pack("<3I", 8, 32, 64), struct.pack("<3I", *settings))
        )
        with pytest.raises(DataError, match="settings are garbled"):
            read("data.h5", model_of([1, 64]))


def with_chunk(stored, **storage):
    def make(file, name, shape):
        dataset = file.create_dataset(name, shape, "f", chunks=shape, **storage)
        dataset.id.write_direct_chunk((0,) * len(shape), stored)

    return make


def half_written(file, name, shape):
    file.create_dataset(name, shape, "f", chunks=(1,) * len(shape))[..., 0] = 1


def virtual(file, name, shape):
    layout = h5py.VirtualLayout(shape, "f")
    layout[...] = h5py.VirtualSource("other.h5", "x", shape)
    file.create_virtual_dataset(name, layout)


def linked_out(file, name, _shape):
    file[name] = h5py.ExternalLink("other.h5", "x")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda file, name, shape: file.create_dataset(name, shape, "f"), "never written"),
        (half_written, "never written"),
        (with_chunk(zlib.compress(bytes(4)), compression="gzip"), "not of its dataset's size"),
        (with_chunk(zlib.compress(bytes(1 << 20)), compression="gzip"), "not of its dataset's size"),
        (with_chunk(zlib.compress(bytes(8))[:-1] + b"?", compression="gzip"), "incorrect data check"),
        (with_chunk(b"\3four", compression="lzf"), "not of its dataset's size"),
        (with_chunk(b"\x20" + bytes(20), scaleoffset=1), "not of its dataset's size"),
        (with_chunk(b"ab", fletcher32=True), "not of its dataset's size"),
        (with_chunk(bytes(8), compression=32001, allow_unknown_filter=True), "filter 32001, a plugin"),
        (lambda f, name, shape: f.create_dataset(name, shape, "f", external=[("other.h5", 0, 8)]), "another"),
        (virtual, "another file"),
        (linked_out, "another file"),
    ],
)
def test_values_that_are_not_there_are_refused_in_records_and_ranges(model_of, read, make, message, libver):
    with h5py.File("other.h5", "w") as file:
        file["x"] = np.float32([[1, 2]])
    for path, name in (("data.h5", "value/0/0"), ("ranges.h5", PAIR)):
        with h5py.File(path, "w", libver=libver) as file:
            file.require_group(name.rpartition("/")[0])
            make(file, name, (1, 2))
    with pytest.raises(DataError, match=f"record 0: .*{message}"):
        read("data.h5", model_of([1, 2]))
    with pytest.raises(DataError, match=f"^'ranges.h5': .*{message}"):
        Ranges.load("ranges.h5")


@pytest.mark.parametrize("name", ["jaxrt", "jaxrt/minima", "value", "name", "name/model_0"])
def test_no_part_of_a_ranges_file_may_lie_in_another(name):
    for path in ("other.h5", "m.h5"):
        chain_ranges(1, 1).save(path)
    with h5py.File("m.h5", "r+") as file:
        del file[name]
        file[name] = h5py.ExternalLink("other.h5", name)
        if name.startswith("name"):
            del file["jaxrt"]
    with pytest.raises(DataError, match="another file"):
        Ranges.load("m.h5")


def test_a_huge_dataset_is_refused_before_it_is_read(model_of, read):
    packed = zlib.compress(bytes(1 << 20))
    with h5py.File("bomb.h5", "w") as file:
        dataset = file.create_dataset("value/0/0", (1, 300 << 18), "f", chunks=(1, 1 << 18), compression=1)
        for start in range(0, dataset.size, 1 << 18):
            dataset.id.write_direct_chunk((0, start), packed)
    with pytest.raises(DataError, match=r"got shape \[1, 78643200\]"):
        read("bomb.h5", model_of([1, 64]))
    with pytest.raises(DataError, match=r"record 0: .*--limits expansion=N"):
        read("bomb.h5", model_of([1, -1]))
    with limits.overridden({"tensor_bytes": 1 << 20}), pytest.raises(DataError, match="tensor_bytes=N"):
        read("bomb.h5", model_of([1, -1]))


def in_string(offset, value):
    return lambda c: put(c, c.index(struct.pack("<IQ", 11, c.index(b"GCOL"))) + offset, value, 4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: put(content, content.index(b"GCOL") + 24, 200), "heap of strings is garbled"),
        (in_string(0, 2**31), "not in its heap"),  # its length
        (in_string(12, 2**20 + 1), "not in its heap"),  # its index, on which HDF5 1.14.2 crashes
        (in_last(b"\x19\1\1\0\x10\0\0\0", 15, 64), "may be damaged"),  # the size of a character
    ],
)
def test_a_damaged_heap_of_names_is_refused(spoil, message):
    with h5py.File(write_plainly("m.h5", {0: {"model_0/subg_0/op_0": (0, 1)}}), "r+") as file:
        file.create_group("name/model_0/subg_0").attrs["op_0"] = "a long name"
    content = bytearray(Path("m.h5").read_bytes())
    spoil(content)
    Path("m.h5").write_bytes(content)
    with pytest.raises(DataError, match=message):
        Ranges.load("m.h5")


def test_groups_that_hold_one_another_come_to_an_end(monkeypatch):
    monkeypatch.setattr(run_groups, "_HARMLESS_PATHS", 200)
    with h5py.File("m.h5", "w") as file:
        value = file.create_group("value")
        for name in range(1, 60):  # 59**4 paths
            value[f"run_{name}"] = file.require_group("loop")
            file[f"loop/{name}"] = h5py.SoftLink("/other")
            file[f"other/x{name}"] = h5py.SoftLink("/last")
            file[f"last/{name}"] = file.require_group("empty")
    with limits.overridden({"expansion": 1}), pytest.raises(DataError, match="number of paths"):
        Ranges.load("m.h5")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("minima", lambda table: table + 100, "which is no range"),
        ("minima", lambda table: table.astype("i4"), "another type"),
        ("records", lambda table: table - 1, "negative"),
        ("records", lambda table: table[1:], "do not fit"),
        ("columns", lambda table: table[[0, 0]], "repeated"),
        ("names", lambda _: np.array([b"[1, 2]"]), "names do not fit"),
        ("operator_counts", lambda _: np.int64([2**31]), "number of operators"),
    ],
)
def test_a_table_that_contradicts_itself_is_refused(name, change, message):
    chain_ranges(2, 1).save("m.h5", runs=False)
    with h5py.File("m.h5", "r+") as file:
        file["jaxrt"][name] = change(file["jaxrt"].pop(name)[()])
    with pytest.raises(DataError, match=message):
        Ranges.load("m.h5")


@pytest.mark.parametrize(("libver", "ordered"), [("earliest", False), ("v108", True), ("latest", False)])
def test_sound_files_of_every_make_give_the_values_that_were_written(libver, ordered):
    values = np.random.default_rng(0).integers(0, 99, (19, 21))
    storages = [
        {},
        {"compression": "gzip"},
        {"compression": "gzip", "shuffle": True, "fletcher32": True, "maxshape": (None, None)},
        {"compression": "lzf", "shuffle": True},
        {"scaleoffset": 0, "compression": "gzip"},
        {"fletcher32": True, "fillvalue": 1, "track_times": True},
    ]
    cases = [(dtype, storage) for dtype in ("<f4", ">i2", "u1") for storage in storages]
    with h5py.File("x.h5", "w", libver=(libver, "latest"), track_order=ordered, userblock_size=512) as file:
        for index, (dtype, storage) in enumerate(cases):
            file.create_dataset(str(index), data=values.astype(dtype), chunks=(2, 8), **storage)
        file["type"] = np.dtype("f2")
        file.create_dataset("typed", data=values, dtype=file["type"])
        file.attrs.update(text="naïve", other=np.zeros(2, [("a", "?"), ("b", "c8", (2, 3))]))
        links = file.create_group("links")
        for index in range(600):
            links[str(index)] = h5py.SoftLink("/typed")
        for index in range(600):
            if index % 50:
                del links[str(index)]
    with open_root("x.h5") as root:
        for name in [b"typed", *(b"%d" % index for index in range(len(cases)))]:
            np.testing.assert_array_equal(root.child(name).values(), values)
        assert sorted(map(int, root.child(b"links").members)) == list(range(0, 600, 50))
        assert root.child(b"links").child(b"50").values().dtype == np.float16
        assert root.attributes() == {"text": "naïve".encode()}
