"""What a file is, when it is not what was asked for."""

import codecs
import io
import os
import re
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .files import PathLike

# What a caller may expect. With any other phrase, such as "a configuration file", all of these are wrong,
# and nobody is asked whether the arguments are swapped.
MODEL = "a model"
RECORDS = "input records"
RANGES = "ranges"
TZA = "a TZA archive"

MANIFEST = "metadata/MANIFEST"
ZIP_DAMAGE = (zipfile.BadZipFile, OSError, EOFError, RuntimeError, ValueError, OverflowError)
_HEAD_BYTES = 1 << 16
_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_CONVERT = "Convert it to Circle or TFLite first"


@dataclass(frozen=True)
class _Kind:
    name: str
    serves_as: tuple[str, ...] = ()
    advice: str = ""
    conversion: str = ""  # the advice where a model was expected


def _foreign(name: str, tool: str) -> _Kind:
    return _Kind(name, conversion=f"{_CONVERT}, with {tool}.")


def _packed(name: str) -> _Kind:
    return _Kind(name, advice="Unpack it first.")


_PYTORCH = _foreign("a PyTorch file", "TICO or litert-torch")
_KERAS = _foreign("a Keras model", "tf.lite.TFLiteConverter")
_HDF5 = _Kind("an HDF5 file", (RECORDS, RANGES))
_PACKAGE = _Kind("an nnpackage", (MODEL,))

# The first pattern that matches the start of the file names it.
_BY_HEAD = {
    rb"....CIR0": _Kind("a Circle model", (MODEL,)),
    rb"....TFL3": _Kind("a TFLite model", (MODEL,)),
    rb"DMMO|OMMD": _Kind("onert's min/max dump", (RANGES,)),
    rb"\xd7\x41[\0-\x08]": _Kind(TZA, (TZA,), conversion="`jaxrt convert` makes a model of a denoiser's."),
    rb"\x93NUMPY": _Kind("a NumPy array", (RECORDS,)),
    rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a|RIFF....WEBP": _Kind("an image", (RECORDS,)),
    rb"version https://git-lfs": _Kind("a Git LFS pointer", advice="Run `git lfs pull` to get the file."),
    rb"(?i)\s*(<!doctype html|<html|<head|<\?xml|<!--)": _Kind(
        "a web page", advice="Download the file itself (the raw link), not the page that shows it."
    ),
    # The version of the format, then the producer's name or the graph.
    rb"\x08[\x03-\x14][\x12\x1a\x28\x3a]": _foreign("an ONNX model", "ONE's one-import-onnx"),
    rb"....ORTM": _Kind("an ONNX Runtime model", conversion="Convert the ONNX model that it came from."),
    rb"....ET\d\d": _foreign("an ExecuTorch program", "TICO or litert-torch, from the PyTorch module"),
    rb"\x80\x02\x8a\x0al\xfc\x9cF": _PYTORCH,
    rb"\x80[\x02\x03][c\]}(]|\x80[\x04\x05]\x95": _Kind("a pickle", advice="jaxrt never opens those."),
    rb'....\0\0\0\0\{\s*"': _Kind("a safetensors file", advice="It holds weights, but no graph."),
    rb"GGUF[\1-\7]\0\0\0": _Kind("a GGUF file", advice="It holds weights, but no graph."),
    rb"LITERTLM": _Kind("a LiteRT-LM bundle", conversion="Extract its TFLite model first."),
    rb"\x0a.{1,3}\x0a.{1,200}?\x12(\x0bPlaceholder|\x05Const)|\x08\x01\x12.{1,5}\x0a": _foreign(
        "a TensorFlow graph", "ONE's one-import-tf"
    ),
    rb"\x1f\x8b\x08": _packed("a gzip archive"),
    rb"\xfd7zXZ\0|BZh\d1AY|\x28\xb5\x2f\xfd|7z\xbc\xaf\x27\x1c": _packed("a compressed archive"),
    rb".{257}ustar": _packed("a tar archive"),
}
# Likewise for the name of any member of a zip archive.
_BY_MEMBER = {
    rf"(.*/)?{MANIFEST}": _PACKAGE,
    r".*/(data\.pkl|archive_format)|serialized_exported_program\.json": _PYTORCH,
    r"model\.weights\.h5": _KERAS,
    r".*\.npy": _Kind("a NumPy .npz file", (RECORDS,)),
    r".*\.(tflite|circle)": _Kind("a zip archive of models with no MANIFEST", advice="Unpack it first."),
}
_SWAPPABLE = {MODEL, RECORDS, RANGES}


def explain(path: PathLike, expected: str) -> str | None:
    """Sentences that say what `path` is instead of `expected`, and what to do: "it is X, not Y. Do Z."

    None if it may be what was expected, or is nothing that we know. Ask once a reader has refused the file:
    raw data can begin like anything. It never raises, and never reads from a pipe.
    """
    try:
        if os.path.isdir(path):
            return _sentences(_folder_kind(Path(path)), expected)
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            return explain_file(file, expected)
    except OSError:
        return None


def explain_file(file: BinaryIO | io.RawIOBase, expected: str) -> str | None:
    """`explain` for an open file that can seek."""
    file.seek(0)
    return _sentences(_kind(file), expected)


def _sentences(kind: _Kind | None, expected: str) -> str | None:
    if kind is None or expected in kind.serves_as:
        return None
    advice = (kind.conversion if expected.startswith(MODEL) else "") or kind.advice
    if not advice and expected in _SWAPPABLE and _SWAPPABLE.intersection(kind.serves_as):
        advice = "Are the arguments swapped?"
    return f"it is {kind.name}, not {expected}. {advice}".rstrip()


def _kind(file: BinaryIO | io.RawIOBase) -> _Kind | None:
    head = (file.read(_HEAD_BYTES) or b"").removeprefix(codecs.BOM_UTF8)
    if not head:
        return _Kind("an empty file", advice="Was it written or downloaded to its end?")
    if head.startswith(_HDF5_MAGIC):  # never opened here: the library can hang on a damaged one
        return _KERAS if re.search(rb"keras_version|model_weights", head) else _HDF5
    if head.startswith(b"PK"):
        try:
            with zipfile.ZipFile(file) as archive:
                return _archive_kind(archive.namelist())
        except ZIP_DAMAGE:
            return None
    return next((kind for start, kind in _BY_HEAD.items() if re.match(start, head, re.DOTALL)), None)


def _archive_kind(members: Iterable[str]) -> _Kind:
    for pattern, kind in _BY_MEMBER.items():
        if any(re.fullmatch(pattern, member) for member in members):
            return kind
    return _Kind(f"a zip archive with no {MANIFEST}", advice="Unpack it first.")


def _folder_kind(folder: Path) -> _Kind:
    if (folder / MANIFEST).is_file():
        return _PACKAGE
    if (folder / "saved_model.pb").is_file():
        return _foreign("a TensorFlow SavedModel", "ONE's one-import-tf")
    return _Kind(
        "a folder",
        (RECORDS,),
        advice="Give the file itself.",
        conversion=f"Give the model file itself; an nnpackage would have {MANIFEST}.",
    )
