"""Turn the names of classes into the numbers of a model's scores."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DataError, quoted, warn
from ..graph import Tensor
from ..io.text import excerpt, read_text
from .catalog import is_label_name
from .inputs import located
from .tables import DELIMITERS, MOST_HEADINGS, cells_of, is_comment, numbered_lines, unquoted, without_remark

_ADVICE = "Give the model's class names in order, one a line, with --classes FILE (DataOptions(classes=...))"


def given_classes(classes: Any) -> list[str]:
    """From the option `classes`: none, a sequence of names, or a file."""
    if not isinstance(classes, str | os.PathLike):
        return [] if classes is None else list(map(str, classes))
    with located(f"cannot read the classes {quoted(classes)}"):
        lines = numbered_lines(read_text(classes) or "")
        names = [without_remark(line).strip(DELIMITERS) for _, line in lines if not is_comment(line)]
        headers = [n for n, name in enumerate(names[:MOST_HEADINGS]) if is_label_name(unquoted(name))]
        if not (names := names[headers[0] + 1 :] if headers else names):
            raise DataError("it holds no names, expected text with one a line")
    return _by_own_numbers(list(map(unquoted, names)))


def _by_own_numbers(lines: list[str]) -> list[str]:
    """Lines such as `3 cat` or `cat,3` go where their numbers say, if those are 0, 1, 2... in any order."""
    rows = list(map(cells_of, lines))
    for end in (0, -1) if all(len(cells) > 1 for cells in rows) else ():
        by_number = {cells[end].rstrip(":."): line for cells, line in zip(rows, lines, strict=True)}
        if by_number.keys() == set(map(str, range(len(lines)))):
            return [by_number[str(number)] for number in range(len(lines))]
    return lines


def among_numbered_classes(
    labels: np.ndarray, classes: Sequence[str], outputs: Sequence[Tensor]
) -> np.ndarray:
    """Where all the classes' names are numbers, such as 1 to 10, labels are those names."""
    if not classes or labels.ndim > 1 or not all(name.isdecimal() and len(name) < 10 for name in classes):
        return labels
    return class_numbers(list(map(str, labels)), [str(int(name)) for name in classes], outputs)


def sorted_classes(names: Sequence[str]) -> list[str]:
    """Capitals come first, as among folders, unless a name is spelled in several ways."""
    spellings, folded = set(names), set(map(_folded, set(names)))
    return sorted(spellings if len(spellings) == len(folded) else folded)


def folder_numbers(names: Sequence[str], folders: Sequence[str], outputs: Sequence[Tensor]) -> np.ndarray:
    """As torchvision numbers class folders. Where too few for that are named by numbers, those count."""
    if all(folder.isdecimal() and len(folder) < 10 for folder in folders):
        if not _fits(len(folders), outputs):
            return np.array(list(map(int, names)))
        if sorted(folders, key=int) != list(folders):
            position, name = next((n, f) for n, f in enumerate(folders) if n != int(f))
            warn(
                f"folder {quoted(name)} is class {position}, as torchvision sorts names. "
                f"If the model has them in numerical order: {_ADVICE}"
            )
    if not _fits(len(folders), outputs):
        if len(folders) == 1:
            raise DataError(
                f"its only class folder is {quoted(folders[0])}. If the classes' folders are inside that "
                f"one, give it as the data. Otherwise: {_ADVICE}"
            )
        if (empty := sorted(set(folders) - set(names))) and _fits(len(folders) - len(empty), outputs):
            raise DataError(
                f"folder {quoted(empty[0])} has no images, but counts as a class, as in torchvision. "
                f"That makes {len(folders)}, more than the model's scores. Remove it. Otherwise: {_ADVICE}"
            )
    return class_numbers(names, folders, outputs)


def class_numbers(names: Sequence[str], classes: Sequence[str], outputs: Sequence[Tensor]) -> np.ndarray:
    """A name is a class's whole line, or else a cell or the first word of it, as in `n01440764 tench`."""
    if not _fits(len(classes), outputs):
        found = ", ".join(tensor.describe() for tensor in outputs)
        raise DataError(
            f"there are {len(classes)} class name(s), from {excerpt(classes[0])} to {excerpt(classes[-1])}, "
            f"but no output has that many scores ({found}), so their numbers are in doubt. {_ADVICE}"
        )
    exact, folded, partial = (defaultdict[str, set[int]](set) for _ in range(3))
    for number, line in enumerate(classes):
        exact[line].add(number)
        folded[_folded(line)].add(number)
        for part in (*cells_of(line), *line.split(maxsplit=1)):
            partial[_folded(part)].add(number)
    numbers = {}
    for name in dict.fromkeys(names):
        matches = exact[name] or folded[_folded(name)] or partial[_folded(name)]
        if len(matches) != 1:
            raise DataError(
                f"{excerpt(name)} names {len(matches) or 'none'} of the classes, which run from "
                f"{excerpt(classes[0])} to {excerpt(classes[-1])}. {_ADVICE}"
            )
        (numbers[name],) = matches
    return np.array([numbers[name] for name in names])


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _fits(count: int, outputs: Sequence[Tensor]) -> bool:
    """One name too few or too many shifts the others. An output of one value cannot show that."""
    scores = [tensor.signature for tensor in outputs if tensor.type.is_float or tensor.is_quantized]
    axes = [[length for length in shape[1:] or shape if length != 1] for shape in scores]
    lengths = {each[-1] for each in axes if each}
    return not lengths or bool(lengths & {count, -1})
