"""An nnpackage gives its own model, and leads nowhere else."""

import os
import stat
import struct
import threading
import zipfile

import pytest
from model_files import manifest, network, zipped

import jaxrt
from jaxrt import limits
from jaxrt.circle import read_graph, serialize_graph
from jaxrt.cli.main import main

MODEL = serialize_graph(network())
SOUND = {"metadata/MANIFEST": manifest("m.circle"), "m.circle": MODEL}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "m.circle").write_bytes(MODEL)  # what an escape would find
    (tmp_path / "p" / "metadata").mkdir(parents=True)
    (tmp_path / "p" / "metadata" / "MANIFEST").write_bytes(manifest("m.circle"))
    return tmp_path / "p"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((manifest(path), "outside the package") for path in ("../m.circle", "..\\m.circle", "/m", "C:m")),
        (manifest("absent"), "'absent', which the (package|archive) lacks"),
        (manifest("a\0"), "no file name|lacks"),
        (manifest("\ud800"), "no file name|lacks"),
        *((text, "names none") for text in (manifest(), manifest(3), b"[]", b'{"models": {}}')),
        *((text, "should be JSON") for text in (b"", b"\xff{", b"[" * 100_000)),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_bad_manifest(folder, text, message):
    (folder / "metadata" / "MANIFEST").write_bytes(text)
    for source in (folder, zipped(SOUND | {"metadata/MANIFEST": text})):
        with pytest.raises(jaxrt.ModelError, match=message):
            read_graph(source)


def test_links_stay_inside_the_folder(folder, tmp_path):
    (folder / "m.circle").symlink_to(tmp_path / "m.circle")
    with pytest.raises(jaxrt.ModelError, match="link to a place outside"):
        read_graph(folder)
    (folder / "m.circle").unlink()
    (folder / "real").write_bytes(MODEL)
    (folder / "m.circle").symlink_to("real")
    (tmp_path / "alias").symlink_to(folder)
    assert read_graph(tmp_path / "alias").description == "a network"
    (folder / "metadata").rename(tmp_path / "metadata")
    (folder / "metadata").symlink_to(tmp_path / "metadata")
    with pytest.raises(jaxrt.ModelError, match="'metadata/MANIFEST' is a link"):
        read_graph(folder)


def test_a_pipe_is_read_only_if_the_user_names_it(folder):
    os.mkfifo(pipe := folder / "m.circle")
    with pytest.raises(jaxrt.ModelError, match="not a regular file"):
        read_graph(folder)
    threading.Thread(target=pipe.write_bytes, args=[MODEL], daemon=True).start()
    assert read_graph(pipe).description == "a network"
    with pytest.raises(jaxrt.ModelError, match="CIR0 or TFL3"):
        read_graph("/dev/zero")


def test_bad_archives():
    def with_header(offset, value):
        contents = bytearray(zipped(SOUND))
        struct.pack_into("<I", contents, contents.rindex(b"PK\1\2") + offset, value)
        return contents

    link = zipfile.ZipInfo("m.circle")
    link.external_attr = stat.S_IFLNK << 16
    for contents, message in [
        (zipped(SOUND)[:-30], "zip archive is truncated or damaged"),
        (zipped(SOUND | {"../x": ""}), r"holds '\.\./x', which is outside"),
        (zipped(SOUND | {"./m.circle": ""}), "more than once"),
        (zipped({f"{p}/{name}": data for p in "ab" for name, data in SOUND.items()}), "several packages"),
        (zipped({"metadata/MANIFEST": manifest("m.circle"), link: "../m.circle"}), "symbolic link"),
        (zipped(SOUND | {"m.circle": zipped(SOUND)}), "first model: it is an nnpackage"),
        (zipped(SOUND | {"m.circle": MODEL[:200]}), "first model: the Circle file is truncated"),
        (zipped(SOUND, zipfile.ZIP_BZIP2), "method 12"),
        (with_header(8, 1), "encrypted"),
        (with_header(16, 0), "CRC"),
        (with_header(24, 100), "CRC"),  # it unpacks to more than it says
        (with_header(24, 2**31), "unpacked size of 'm.circle' is 2,147,483,648.* expansion=N"),
    ]:
        with pytest.raises(jaxrt.JaxrtError, match=message):
            read_graph(contents)
    with (
        limits.overridden({"archive_bytes": len(MODEL) - 1}),
        pytest.raises(jaxrt.JaxrtError, match="archive_bytes=N"),
    ):
        read_graph(zipped(SOUND))


def test_a_package_zipped_on_windows(tmp_path):
    members = {
        "p\\metadata\\MANIFEST": manifest("a\\m.circle").decode().encode("utf-8-sig"),
        "p\\a\\m.circle": MODEL,
    }
    (tmp_path / "p.zip").write_bytes(zipped(members))
    for graph in read_graph(zipped(members)), read_graph(tmp_path / "p.zip"):
        assert graph.description == "a network" and not graph.tensors[1].data.flags.writeable


def test_info_describes_a_zipped_package(tmp_path, capsys):
    (tmp_path / "p.zip").write_bytes(zipped(SOUND))
    assert main(["info", str(tmp_path / "p.zip")]) == 0
    assert capsys.readouterr().out.startswith("description  a network")
