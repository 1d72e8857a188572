"""ONE's layout, /value/run_{r}/model_{m}/subg_{s}/op_{i} and input_{i}: written in bulk, and read."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

import h5py
import numpy as np

from ... import limits
from ...errors import DataError, quoted
from ...io.hdf5.guarded import Node
from ...io.hdf5.raw_writer import PAIR_VALUES, SUPERBLOCK_SIZE, Image, superblock
from ..entries import dense_pairs
from ..table import Entry

PLACEHOLDER = "jaxrt_placeholder"  # the attribute that marks a (0, 0) which was never measured
_NUMBER = "(0|[1-9][0-9]{0,8})"
_RUN = re.compile(f"(?:run_)?{_NUMBER}".encode())
_ENTRY = re.compile(f"model_{_NUMBER}/subg_{_NUMBER}/(op|input)_{_NUMBER}")
_EARLY_ENTRY = re.compile(f"{_NUMBER}/{_NUMBER}/(){_NUMBER}")  # onert of early 2023
_HARMLESS_PATHS = 10_000
_PATH_BYTES = 1000  # so that the default limit allows a path for every 5 bytes; a range takes 170


@dataclass(frozen=True)
class _Template:
    """The bytes of one run as if it began at address 0."""

    words: np.ndarray
    addresses: np.ndarray  # which words hold an address
    values: np.ndarray  # [entries, 2]: which 4-byte halves hold the values
    root: int

    def copies(self, pairs: np.ndarray, base: int) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of a run for each row of `pairs`, and their groups' addresses."""
        starts = base + self.words.nbytes * np.arange(len(pairs), dtype=np.uint64)
        block = np.tile(self.words, (len(pairs), 1))
        block[:, self.addresses] += starts[:, None]
        block.view("<f4")[:, self.values] = pairs
        return block, starts + self.root


def _template(entries: Iterable[Entry]) -> _Template:
    image, values = Image(), []
    models: dict[int, dict[int, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for entry in entries:
        address = models[entry.model][entry.subgraph][entry.name] = image.pair()
        values.append((address + PAIR_VALUES) // 4)
    root = image.group(
        {
            f"model_{m}": image.group({f"subg_{s}": image.group(pairs) for s, pairs in subgraphs.items()})
            for m, subgraphs in models.items()
        }
    )
    halves = np.array(values, np.intp)[:, None] + [0, 1]
    return _Template(np.frombuffer(image.data, "<u8"), np.array(image.addresses), halves, root)


def _blocks(
    entries: Sequence[Entry], chunks: Iterable[np.ndarray]
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Runs in the order of the file: their numbers, a row of bytes for each, and their groups' addresses."""

    @lru_cache(maxsize=256)
    def template(pattern: bytes) -> _Template:
        return _template(entry for entry, present in zip(entries, pattern, strict=True) if present)

    position, first = SUPERBLOCK_SIZE, 0
    for pairs in chunks:
        present = ~np.isnan(pairs[..., 0])
        rows_with = defaultdict(list)  # control flow makes runs differ in the entries that they have
        for row, flags in enumerate(present):
            rows_with[flags.tobytes()].append(row)
        for pattern, rows in rows_with.items():
            block, addresses = template(pattern).copies(pairs[rows][:, present[rows[0]]], position)
            position += block.nbytes
            yield first + np.array(rows), block, addresses
        first += len(pairs)


def changed_runs(
    file: BinaryIO, value: Node, entries: Sequence[Entry], chunks: Iterable[np.ndarray]
) -> Iterator[int]:
    """The runs whose bytes are not as `write_runs` left them. Far faster than reading their values."""
    file.seek(SUPERBLOCK_SIZE)
    for runs, block, addresses in _blocks(entries, chunks):
        found = np.zeros_like(block)
        file.readinto(found.data)  # type: ignore[attr-defined]
        linked = [value.members.get(b"run_%d" % run, -1) for run in runs.tolist()]
        yield from runs[(found != block).any(axis=1) | (addresses != linked)].tolist()


def write_runs(file: BinaryIO, entries: Sequence[Entry], chunks: Iterable[np.ndarray]) -> None:
    """Write a whole HDF5 file that holds /value. A chunk is [runs, entries, 2], with NaN for no entry."""
    file.write(bytes(SUPERBLOCK_SIZE))
    roots: dict[int, int] = {}
    for runs, block, addresses in _blocks(entries, chunks):
        file.write(block.data)
        roots.update(zip(runs.tolist(), addresses.tolist(), strict=True))
    top = Image(file.tell())
    root = top.group({"value": top.group({f"run_{r}": address for r, address in roots.items()})})
    file.write(top.data)
    file.seek(0)
    file.write(superblock(root, top.end))


def parse_entry(path: str) -> Entry | None:
    match = _ENTRY.fullmatch(path) or _EARLY_ENTRY.fullmatch(path)
    if match is None:
        return None
    return Entry(int(match[1]), int(match[2]), "input" if match[3] == "input" else "op", int(match[4]))


def list_runs(value: Node) -> tuple[dict[int, bytes], list[bytes]]:
    """The children of /value: runs by ascending number, and the rest."""
    runs: dict[int, bytes] = {}
    strays = []
    for name in value.members:
        match = _RUN.fullmatch(name)
        if not match or runs.setdefault(int(match[1]), name) != name:
            strays.append(name)
    return dict(sorted(runs.items())), strays


def read_runs(value: Node, names: Sequence[bytes]) -> tuple[list[Entry], np.ndarray, list[bytes]]:
    """The entries of the named runs, their pairs as [runs, entries, 2], and the paths that are no entry."""
    column_of: dict[Entry, int] = {}
    parsed = lru_cache(maxsize=None)(lambda path: parse_entry(path.decode(errors="replace")))
    rows, strays, visits = [], [], 0
    for run in names:
        row = {}
        for path, item in _below(value.child(run), depth=3):
            # Groups that link to one another stand for any number of paths.
            if (visits := visits + 1) % _HARMLESS_PATHS == 0:
                limits.require_proportion(
                    visits, value.structures.end // _PATH_BYTES, "its number of paths", 0
                )
            if item is None:
                continue
            if (entry := parsed(path)) is None:
                strays.append(run + b"/" + path)
            elif (pair := _pair(item, run, entry)) is not None:
                row[column_of.setdefault(entry, len(column_of))] = pair
        rows.append((np.array(list(row), np.intp), np.array(list(row.values()), np.float32).reshape(-1, 2)))
    return list(column_of), dense_pairs(rows, len(column_of)), strays


def _below(item: Node, depth: int, prefix: bytes = b"") -> Iterator[tuple[bytes, Node | None]]:
    """Whatever lies `depth` levels down, and None for each group on the way."""
    is_end = depth == 0 or not item.is_group
    yield prefix[:-1], item if is_end else None
    for name in () if is_end else item.members:
        yield from _below(item.child(name), depth - 1, prefix + name + b"/")


def _pair(item: Node, run: bytes, entry: Entry) -> np.ndarray | None:
    if not item.is_dataset:
        found = "no dataset"
    elif item.id.get_type().get_class() != h5py.h5t.FLOAT or item.id.shape not in ((2,), (1, 2), (2, 1)):
        found = f"{item.id.dtype}{list(item.id.shape or ())}"
    else:
        pair = np.empty(2, np.float32)
        item.read_into(pair, h5py.h5t.NATIVE_FLOAT)
        return None if pair[0] == 0 == pair[1] and item.has_attribute(PLACEHOLDER.encode()) else pair
    raise DataError(f"{quoted(f'/value/{run.decode()}/{entry}')} is {found}, expected float32[2]: min, max")
