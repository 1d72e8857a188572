"""Tell what a file holds from its contents, and explain it when that is not what was expected.

`mimetypes` goes by the name alone, and libmagic knows none of the model formats.
"""

import io
import os
import re
import stat
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, cast

from .files import PathLike

# What a caller may expect. With any other phrase, such as "a configuration file", all of these are wrong,
# and nobody is asked whether the arguments are swapped.
MODEL = "a model"
RECORDS = "input records"
RANGES = "ranges"
TZA = "a TZA archive"

MANIFEST = "metadata/MANIFEST"
NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06", b"PK\x07\x08")
HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
LFS_POINTER = b"version https://git-lfs"
ZIP_DAMAGE = (zipfile.BadZipFile, OSError, EOFError, RuntimeError, ValueError, OverflowError)
_HEAD_BYTES = 1 << 16
_UNPACK = "Unpack it first."

File = BinaryIO | io.RawIOBase
Format = Literal["flatbuffer", "minmax", "tza", "npy", "zip", "hdf5", "folder"]


@dataclass(frozen=True)
class Kind:
    name: str = ""  # as a message says it; empty if the contents do not tell
    format: Format | None = None
    serves_as: tuple[str, ...] = ()
    advice: str = ""
    conversion: str = ""  # the advice where a model was expected
    is_foreign_model: bool = False


def _foreign(name: str, conversion: str, format: Format | None = None) -> Kind:
    return Kind(name, format, conversion=conversion, is_foreign_model=True)


_FROM_TORCH = "and give that to `jaxrt.from_torch`."
_FROM_CHECKPOINT = f"Load it into its PyTorch module, {_FROM_TORCH}"
_FROM_SOURCE = f"Find the PyTorch module that it was made from, {_FROM_TORCH}"
_FROM_KERAS = "Convert it to TFLite with `tf.lite.TFLiteConverter.from_keras_model`."
_FROM_ONNX = "to Circle with ONE's one-import-onnx, or to TFLite with onnx2tf."
_NO_GRAPH = "It holds weights, but no graph."
_PT2 = _foreign(
    "a PyTorch exported program",
    "Opening one can run code, so that is done only for a file named .pt2, and never by the stand-ins for "
    "ONE's tools. If you trust it, `jaxrt convert NAME.pt2 NAME.circle` converts it.",
    "zip",
)

# The first pattern that matches the start of the file names it.
_BY_HEAD = {
    rb"....CIR0": Kind("a Circle model", "flatbuffer", (MODEL,)),
    rb"....TFL3": Kind("a TFLite model", "flatbuffer", (MODEL,)),
    rb"DMMO|OMMD": Kind("onert's min/max dump", "minmax", (RANGES,)),
    rb"\xd7\x41(?:[\0-\x08]|\Z)": Kind(
        TZA, "tza", (TZA,), conversion="`jaxrt convert` makes a model of a denoiser's."
    ),
    NPY_MAGIC: Kind("a NumPy array", "npy", (RECORDS,)),
    b"|".join(ZIP_MAGIC): Kind(format="zip"),
    rb"\Z": Kind("an empty file", advice="Was it written or downloaded to its end?"),
    rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a|RIFF....WEBP": Kind("an image", None, (RECORDS,)),
    LFS_POINTER: Kind("a Git LFS pointer", advice="Run `git lfs pull` to get the file."),
    rb"(?i)\s*(<!doctype html|<html|<head|<\?xml|<!--)": Kind(
        "a web page", advice="Download the file itself (the raw link), not the page that shows it."
    ),
    # The version of the format, then the producer's name or the graph.
    rb"\x08[\x03-\x14][\x12\x1a\x28\x3a]": _foreign("an ONNX model", f"Convert it {_FROM_ONNX}"),
    rb"....ORTM": _foreign("an ONNX Runtime model", f"Convert the ONNX model that it came from {_FROM_ONNX}"),
    rb"....ET\d\d": _foreign("an ExecuTorch program", _FROM_SOURCE),
    rb"\x80\x02\x8a\x0al\xfc\x9cF": _foreign("a PyTorch file", _FROM_CHECKPOINT),
    rb"\x80[\x02\x03][c\]}(]|\x80[\x04\x05]\x95": Kind("a pickle", advice="jaxrt never opens those."),
    rb'....\0\0\0\0\{\s*"': _foreign("a safetensors file", f"{_NO_GRAPH} {_FROM_CHECKPOINT}"),
    rb"GGUF[\1-\7]\0\0\0": _foreign(
        "a GGUF file", f"{_NO_GRAPH} Load it with transformers (`gguf_file=`), {_FROM_TORCH}"
    ),
    rb"LITERTLM": _foreign(
        "a LiteRT-LM bundle", "Unpack its TFLite model with the litert-lm-builder package."
    ),
    rb"\x0a.{1,3}\x0a.{1,200}?\x12(\x0bPlaceholder|\x05Const)|\x08\x01\x12.{1,5}\x0a": _foreign(
        "a TensorFlow graph", "Convert it to Circle with ONE's one-import-tf."
    ),
    rb"\x1f\x8b\x08": Kind("a gzip archive", advice=_UNPACK),
    rb"\xfd7zXZ\0|BZh\d1AY|\x28\xb5\x2f\xfd|7z\xbc\xaf\x27\x1c": Kind("a compressed archive", advice=_UNPACK),
    rb".{257}ustar": Kind("a tar archive", advice=_UNPACK),
}
# Likewise for the name of any member of a zip archive.
_BY_MEMBER = {
    rf"(.*/)?{MANIFEST}": Kind("an nnpackage", "zip", (MODEL,)),
    # torch.export.load would link such a package's libraries into the process.
    r"(.*/)?data/aotinductor/.*": _foreign("a compiled AOTInductor package", _FROM_SOURCE, "zip"),
    r"[^/]*/models/model\.json|serialized_exported_program\.json": _PT2,  # the second up to PyTorch 2.7
    r".*/constants\.pkl": _foreign("a TorchScript program", _FROM_SOURCE, "zip"),
    r".*/(data\.pkl|archive_format)": _foreign("a PyTorch file", _FROM_CHECKPOINT, "zip"),
    r"model\.weights\.h5": _foreign("a Keras model", _FROM_KERAS, "zip"),
    r".*\.npy": Kind("a NumPy .npz file", "zip", (RECORDS,)),
    r".*\.(tflite|circle)": Kind("a zip archive of models with no MANIFEST", "zip", advice=_UNPACK),
}
_HUB_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
_SWAPPABLE = {MODEL, RECORDS, RANGES}


def kind_of(source: PathLike | File | bytes) -> Kind:
    """What a path, an open file that can seek, or a file's first bytes hold. Raises OSError for a bad path.

    A pipe or a device is never read, and a zip archive that is damaged or not whole has only its format.
    Raw values can begin like anything, so for them this is just a guess.
    """
    if not isinstance(source, str | os.PathLike):
        return _file_kind(io.BytesIO(source) if isinstance(source, bytes) else source)
    mode = os.stat(source).st_mode
    if not stat.S_ISREG(mode):
        return _folder_kind(Path(source)) if stat.S_ISDIR(mode) else Kind()
    with open(source, "rb") as file:
        return _file_kind(file)


def explain(source: PathLike | File | bytes, expected: str) -> str | None:
    """Sentences that say what `source` is instead of `expected`, and what to do: "it is X, not Y. Do Z."

    None if it may be what was expected, is nothing that we know, or cannot be read.
    """
    try:
        kind = kind_of(source)
    except (OSError, ValueError):
        return None
    if not kind.name or expected in kind.serves_as:
        return None
    if kind.is_foreign_model and expected.startswith(MODEL):
        return f"it is {kind.name}, not a Circle or TFLite model. {kind.conversion}"
    advice = (kind.conversion if expected.startswith(MODEL) else "") or kind.advice
    if not advice and expected in _SWAPPABLE and _SWAPPABLE.intersection(kind.serves_as):
        advice = "Are the arguments swapped?"
    return f"it is {kind.name}, not {expected}. {advice}".rstrip()


def is_pt2(source: object) -> bool:
    """Whether it is the path of a file that is both named and built as torch.export.save writes them."""
    is_named = isinstance(source, str | os.PathLike) and os.fsdecode(source).lower().endswith(".pt2")
    try:
        return is_named and kind_of(cast(PathLike, source)) is _PT2
    except (OSError, ValueError):  # whoever reads it next says so
        return False


def hdf5_start(file: File) -> int | None:
    """Where the superblock is: at 0, or behind a user block of 512, 1024, 2048 or more bytes."""
    size, start = file.seek(0, os.SEEK_END), 0
    while start < size:
        file.seek(start)
        if file.read(len(HDF5_MAGIC)) == HDF5_MAGIC:
            return start
        start = 2 * start or 512
    return None


def _file_kind(file: File) -> Kind:
    file.seek(0)
    head = (file.read(_HEAD_BYTES) or b"").removeprefix(b"\xef\xbb\xbf")  # a web page may have UTF-8's mark
    kind = next((kind for start, kind in _BY_HEAD.items() if re.match(start, head, re.DOTALL)), Kind())
    if kind.format == "zip":
        return _zip_kind(file)
    if kind.format or hdf5_start(file) is None:
        return kind
    if re.search(rb"keras_version|model_weights", head):  # Not opened: the library can hang on damage.
        return _foreign("a Keras model", _FROM_KERAS, "hdf5")
    return Kind("an HDF5 file", "hdf5", (RECORDS, RANGES))


def _zip_kind(file: File) -> Kind:
    try:
        with zipfile.ZipFile(file) as archive:
            members = [name.replace("\\", "/") for name in archive.namelist()]
    except ZIP_DAMAGE:
        return Kind(format="zip")
    for pattern, kind in _BY_MEMBER.items():
        if any(re.fullmatch(pattern, member) for member in members):
            return kind
    return Kind(f"a zip archive with no {MANIFEST}", "zip", advice=_UNPACK)


def _folder_kind(folder: Path) -> Kind:
    if (folder / MANIFEST).is_file():
        return Kind("an nnpackage", "folder", (MODEL,))
    if (folder / "saved_model.pb").is_file():
        how = "Convert it to TFLite with `tf.lite.TFLiteConverter.from_saved_model`."
        return _foreign("a TensorFlow SavedModel", how, "folder")
    if (folder / "config.json").is_file() and any((folder / name).is_file() for name in _HUB_WEIGHTS):
        return _foreign("a Hugging Face checkpoint", _FROM_CHECKPOINT, "folder")
    hint = f"Give the model file itself; an nnpackage would have {MANIFEST}."
    return Kind("a folder", "folder", (RECORDS,), "Give the file itself.", hint)
