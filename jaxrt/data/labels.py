"""Find the class label of each record: in the data itself, in a file, or in a sequence."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError, quoted
from ..graph.batch import Batch
from ..io.file_kinds import NPY_MAGIC, kind_of
from ..io.reading import naming_mixups
from ..io.text import excerpt, text_of
from .catalog import Catalog, PassingLabels, from_one_hot, label_array, label_rows
from .class_names import among_numbered_classes, class_numbers, folder_numbers, given_classes, sorted_classes
from .file_names import FileIndex, FileLabel, has_record_suffix
from .formats.hdf5_stacked import hdf5_arrays
from .formats.numpy_files import npz_arrays, parse_npy
from .inputs import located
from .label_tables import ADVICE, NUMBER, file_labels, numbers_in_order, require_ascending
from .records import Records
from .selection import is_grouped, warn_if_sorted


class Labels:
    """The labels of opened records, under the records' own numbers. See `labels_for`."""

    def __init__(self, values: np.ndarray | PassingLabels, records: Records, catalog: Catalog) -> None:
        self._values, self._records, self._catalog = values, records, catalog
        self._classes = [] if isinstance(values, np.ndarray) else given_classes(records.options.classes)

    def of(self, batch: Batch) -> np.ndarray:
        """int64 [batch.count], or [batch.count, tokens], where a negative label marks a token to ignore."""
        numbers = np.arange(batch.start, batch.start + batch.count)
        if self._catalog.chosen is not None:
            numbers = self._catalog.chosen[numbers]
        if not isinstance(self._values, np.ndarray):
            return self._streamed([self._values.labels[number] for number in numbers], numbers)
        check_count(self._values, numbers[-1] + 1, may_exceed=True)
        return self._values[numbers]

    def check_all_used(self, count: int) -> None:
        """After a pass over `count` records: a label too many may have shifted them all."""
        items, values = self._catalog.items, self._values
        if items and self._catalog.count is None and isinstance(values, np.ndarray) and len(values) != count:
            total = items.count_up_to(len(values) + 1)
            check_count(values, total, limit=self._records.options.limit, at_least=total > len(values))

    def misses_classes(self) -> bool:
        """Whether a limit takes the first of records that are sorted by class, and could take others."""
        values, limit = self._values, self._records.options.limit
        if not isinstance(values, np.ndarray) or values.ndim > 1 or self._catalog.chosen is not None:
            return False
        return limit is not None and limit < len(values) == self._catalog.count and is_grouped(values)

    def _streamed(self, labels: list[Any], numbers: np.ndarray) -> np.ndarray:
        for number, label in zip(numbers, labels, strict=True):
            if label is None or isinstance(label, DataError):
                raise label or DataError(f"record {number} of the data has no label, but the first has one")
        if isinstance(labels[0], str):
            if not self._classes:  # Sorting them would need them all.
                raise DataError("the data's labels are names: list all in order, as DataOptions(classes=...)")
            return class_numbers(list(map(str, labels)), self._classes, self._records.outputs)
        found = _class_numbers(labels, "the data's labels", numbers)
        return among_numbered_classes(found, self._classes, self._records.outputs)


def labels_for(records: Records, labels: Any = None) -> Labels | None:
    """The records' labels: the user's `labels`, or else those that the data carries, or else None.

    Open the records with the user's options as they are (limit and all), and call this before reading any:

        records = open_records(data, model, data_options)
        truth = labels_for(records, labels)
        for batch in records.batches(size_for):
            expected = truth.of(batch)  # it uses batch.start and batch.count alone
        truth.check_all_used(count)

    A loader's labels come with its records, so ask for a batch's only once it has been read. For several
    passes, read `records.replayable()`: `truth` holds for those too. Records that are opened again, as for
    another model, need a call of their own, since a loader may shuffle.
    """
    catalog = records.catalog()
    if labels is None and catalog.items:
        return Labels(catalog.items, records, catalog) if catalog.items.has_labels() else None
    name = f"the labels {quoted(labels)}" if _is_path(labels) else "the labels"
    if labels is None:
        with located(name := f"the labels in {records.name}"):
            if (labels := catalog.labels and catalog.labels()) is None:
                return None
            if catalog.folders and records.options.classes is None:
                return Labels(folder_numbers(labels, catalog.folders, records.outputs), records, catalog)
            if catalog.folders:
                classes = given_classes(records.options.classes)
                return Labels(class_numbers(labels, classes, records.outputs), records, catalog)
            if catalog.count == 1:
                labels = label_rows(labels, 1)
    limit = records.options.limit if catalog.chosen is None else None
    values = _numbers_for(labels, name, records, catalog, limit)
    if catalog.count is not None:
        check_count(values, catalog.count, limit=limit)
    elif catalog.items:
        catalog.items.keeps_place = True
    truth = Labels(values, records, catalog)
    if limit and limit < len(values) and not truth.misses_classes():
        warn_if_sorted(values[:limit])
    return truth


def read_labels(labels: Any) -> np.ndarray:
    """Class numbers from a path or a sequence, in their own order, as int64 [records]."""
    name = f"the labels {quoted(labels)}" if _is_path(labels) else "the labels"
    values = _class_numbers(_read(labels, name, Catalog(), FileIndex(()))[0], name)
    if values.ndim > 1:
        raise DataError(f"{name} have shape {list(values.shape)}, expected one class number for each record")
    return values


def check_count(
    labels: np.ndarray,
    records: int,
    *,
    may_exceed: bool = False,
    at_least: bool = False,
    limit: int | None = None,
) -> None:
    """One for each record of the data set, or for each of those within the limit."""
    if len(labels) in (records, limit and min(limit, records)) or (may_exceed and len(labels) > records):
        return
    found, hint = f"at least {records}" if may_exceed or at_least else records, ""
    if len(labels) == records + 1 and labels[0] == 0:
        hint = ". The first, 0, may be the header that pandas writes: save them with header=False"
    raise DataError(f"there are {len(labels)} labels for {found} records; give one for each, in order{hint}")


def _is_path(labels: Any) -> bool:
    return isinstance(labels, str | os.PathLike)


def _numbers_for(labels: Any, name: str, records: Records, catalog: Catalog, limit: int | None) -> np.ndarray:
    """In the order of the data set's records."""
    index = FileIndex(catalog.files)
    values, rows = _read(labels, name, catalog, index)
    classes = given_classes(records.options.classes)
    with located(name):
        names = [value for value in values if not NUMBER.fullmatch(value)] if isinstance(values, list) else []
        if names and isinstance(values, list):
            if not classes and not set(values) - set(catalog.folders):
                classes = list(catalog.folders)
            if not classes and len(names) < len(values):
                number = next(filter(NUMBER.fullmatch, values))
                raise DataError(
                    f"they mix numbers and names, such as {excerpt(number)} and {excerpt(names[0])}"
                )
            values = class_numbers(values, classes or sorted_classes(values), records.outputs)
        elif isinstance(values, np.ndarray):
            values = from_one_hot(values, records.outputs)
        order = index.rows_by_record(rows, limit) if rows and catalog.files else slice(None)
    numbers = _class_numbers(values, name, [row.file for row in rows] or None)[order]
    with located(name):
        return numbers if names else among_numbered_classes(numbers, classes, records.outputs)


def _read(
    labels: Any, name: str, catalog: Catalog, index: FileIndex
) -> tuple[np.ndarray | list[str], list[FileLabel]]:
    """Numbers or words, and the rows that they come from if those name files."""
    try:
        with located(f"cannot read {name}"):
            if isinstance(labels, str) and labels in catalog.arrays:
                labels = catalog.arrays[labels]()
            elif _is_path(labels):
                labels = _read_file(Path(labels), index)
            elif isinstance(labels, Mapping):
                if not catalog.files:
                    raise DataError("a dict gives the labels of files, but the records are not files")
                labels = [FileLabel(0, str(file), str(label)) for file, label in labels.items()]
            if isinstance(labels, list) and labels and isinstance(labels[0], FileLabel):
                if not catalog.files:
                    require_ascending([row.file for row in labels], "column of files")
                return [row.label for row in labels], labels
        array = np.asarray(labels)
    except (ValueError, TypeError, EOFError, OverflowError) as error:
        raise DataError(f"cannot read {name} ({error}). {ADVICE}") from error
    is_text = array.ndim == 1 and array.dtype.kind in "UO" and all(isinstance(x, str) for x in array)
    return (array.tolist() if is_text else array), []


def _read_file(path: Path, index: FileIndex) -> np.ndarray | list[FileLabel]:
    if path.is_file() and (format := kind_of(path).format) in ("zip", "hdf5"):
        with naming_mixups(path, "labels"):
            return label_array(npz_arrays(path) if format == "zip" else hdf5_arrays(path))
    with open(path, "rb") as file:
        if file.peek(len(NPY_MAGIC)).startswith(NPY_MAGIC):
            return parse_npy(file.read())
        with naming_mixups(path, "labels"):
            if (text := text_of(file)) is None:
                raise DataError(f"the file is neither .npy nor text. {ADVICE} Save text as UTF-8.")
            return (
                file_labels(text, has_record_suffix)
                or file_labels(text, lambda cell: not NUMBER.fullmatch(cell) and index.knows(cell))
                or _by_numbered_files(text, index)
                or numbers_in_order(text)
            )


def _by_numbered_files(text: str, index: FileIndex) -> list[FileLabel]:
    """Ids such as 7 for 7.png. Unless they are all the files' names, they are numbers of rows."""
    try:
        rows = file_labels(text, index.knows)
        index.rows_by_record(rows, None)
    except DataError:
        return []
    has_labels = any(row.label.strip("0") for row in rows)  # 3,0 may be 3.0
    return rows if has_labels and len(rows) == len({row.file for row in rows}) else []


def _class_numbers(labels: Any, name: str, records: Sequence[Any] | np.ndarray | None = None) -> np.ndarray:
    """Checked, as int64 [records] or [records, tokens]. `records` are what a message calls the rows."""
    try:
        array = np.asarray(labels)
        array = array.astype(float) if array.dtype.kind == "U" else array
    except ValueError as error:
        raise DataError(f"cannot read {name} ({error}). {ADVICE}") from error
    lengths = [length for length in array.shape[1:] if length != 1]
    if not array.ndim or len(lengths) > 1 or not array.size or array.dtype.kind not in "biuf":
        raise DataError(
            f"{name} are {array.dtype}{list(array.shape)}, expected one class number for each record or token"
        )
    array = array.reshape(len(array), *lengths)
    lowest = -(2**31) if lengths else 0
    if len(wrong := np.argwhere(~((array >= lowest) & (array < 2**31) & (array == np.floor(array))))):
        row = wrong[0][0]
        record = row if records is None else records[row]
        raise DataError(
            f"{name} give record {excerpt(record) if isinstance(record, str) else record} the class "
            f"{array[tuple(wrong[0])]:g}, expected a whole number from 0"
        )
    return array.astype(np.int64)
