"""Read a tensor from numbers in a text file, as Arm NN's data sets have it.

`numpy.loadtxt` wants rows of one length, one delimiter and no heading, and it reads 1,5 as two values.
"""

import re

import numpy as np

from ...errors import DataError, quoted
from ...graph import Tensor
from ...io.text import excerpt
from ..inputs import Inputs
from ..tables import MOST_HEADINGS, is_comment, numbered_lines, without_remark
from .raw import shape_for_count

_SEPARATORS = str.maketrans(dict.fromkeys(",;|[]\"'\ufeff\u200b\x1a", " ") | {"\u2212": "-"})
_EMPTY_CELL = re.compile(r"(?:^|[,;])\s*[,;]\s*[^\s,;]")
_COMMA_IN_NUMBER = re.compile(r"(?<![^\s;|\"'])[^\s;|\"']*\d,\d[^\s;|\"']*")
# Signs that a comma between digits is not what separates the values.
_OTHER_SEPARATOR = re.compile(
    r'''[;|]|[\d.]\s+[-+.\d]|"[-+]?[\d.]+(?:,\d{3})*,\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"'''
)
_NOT_A_LABEL = re.compile(r"(?i)\W*\d.*|#.*|n/?a|null|none|[-?]+")
_LONE_DECIMAL = re.compile(r"[-+]?\d+(?:,\d+)?(?:[eE][-+]?\d+)?")


def from_text(text: str, path: str, tensor: Tensor, inputs: Inputs) -> np.ndarray:
    """One record of one input, in row-major order. The numbers are real values for a quantized input."""
    lines = [(n, without_remark(line)) for n, line in numbered_lines(text) if not is_comment(line)]
    for _ in range(MOST_HEADINGS):
        if len(lines) < 2 or not _is_heading(lines[0][1]):
            break
        number, line = lines.pop(0)
        inputs.warn_once(f"{quoted(path)}, line {number}: {excerpt(line)} is taken as a heading", "heading")
    is_whole = tensor.type.is_integer and not tensor.is_quantized
    values: list[float] = []
    for number, line in lines:
        try:
            values += _numbers(line, is_whole)
        except DataError as error:
            raise DataError(f"line {number}: {error}") from None
    # One decimal number a line looks the same as two columns; only the count can tell.
    with_comma = [line for _, line in lines if "," in line]
    if with_comma and len(values) != tensor.size and all(_LONE_DECIMAL.fullmatch(line) for _, line in lines):
        raise _decimal_comma(with_comma[0])
    shape = shape_for_count(len(values), tensor)
    return inputs.convert_one(np.array(values).reshape(shape), tensor)


def _is_heading(line: str) -> bool:
    """Words only: nothing that is a number, a spoilt one, or the mark of a missing one."""
    words = line.translate(_SEPARATORS).split()
    return not any(_number(word) is not None or _NOT_A_LABEL.fullmatch(word) for word in words)


def _numbers(line: str, is_whole: bool) -> list[float]:
    if "," in line and _OTHER_SEPARATOR.search(line) and (found := _COMMA_IN_NUMBER.search(line)):
        raise _decimal_comma(found[0])
    if ("," in line or ";" in line) and _EMPTY_CELL.search(line):
        raise DataError(f"a value is missing between two separators in {excerpt(line)}")
    words = line.translate(_SEPARATORS).split()
    if "_" not in line:
        try:
            return list(map(int if is_whole else float, words))
        except ValueError:
            pass
    numbers = []
    for position, word in enumerate(words, 1):
        if (value := _number(word)) is None:
            raise DataError(f"value {position}, {excerpt(word)}, is not a number")
        numbers.append(value)
    return numbers


def _number(word: str) -> float | None:
    try:
        return None if "_" in word else float.fromhex(word) if "0x" in word.lower() else float(word)
    except (ValueError, OverflowError):
        return None


def _decimal_comma(found: str) -> DataError:
    return DataError(
        f"{excerpt(found)} seems to have a decimal comma or a thousands separator. "
        "Save the numbers with a decimal point and no grouping, as in 1234.5"
    )
