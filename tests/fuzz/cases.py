"""Damaged files, made from sound ones by seeded mutations, and what reading one may end in."""

import random
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from jaxrt.errors import JaxrtError

Mutation = Callable[[bytes, random.Random], bytes]

_EDGES = [0, 1, 2, 3, 8, *(2**bits + step for bits in (7, 8, 15, 16, 24, 31, 32, 40, 63) for step in (-1, 0))]


@dataclass(frozen=True)
class Format:
    """
    seeds      the contents of sound files; it may write the files that they name into the given folder
    read       does with a file what a user would; a JaxrtError is the only way in which it may fail
    mutations  those that know the format. Each is given a seed as it is
    share      of the cases, against the other formats'
    """

    name: str
    suffix: str
    seeds: Callable[[Path], Sequence[bytes]]
    read: Callable[[Path], object]
    mutations: Sequence[Mutation] = ()
    share: float = 1


def formats():
    """By name: the FORMATS of every *_formats.py in this folder."""
    modules = [import_module(f"fuzz.{p.stem}") for p in sorted(Path(__file__).parent.glob("*_formats.py"))]
    return {format.name: format for module in modules for format in module.FORMATS}


def edge(rng, width=8):
    """A number at which lengths, counts and offsets tend to go wrong, as little-endian bytes."""
    return (rng.choice([*_EDGES, -1, -2]) % 256**width).to_bytes(width, "little")


def overwritten(content, position, new):
    return content[:position] + new + content[position + len(new) :]


def mutate_bytes(content, rng):
    """One change that knows nothing of the format."""
    position, length = rng.randrange(len(content) + 1), rng.choice([1, 2, 4, 8, 32, 512])
    for _ in range(8):  # Padding is most of some files, and nobody reads it.
        if not any(content[max(0, position - 4) : position + 4]):
            position = rng.randrange(len(content) + 1)
    source, width = rng.randrange(len(content) + 1), rng.choice([1, 2, 4, 8])
    match rng.choices(range(8), [4, 3, 4, 2, 1, 1, 1, 1])[0]:
        case 0:
            flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in content[position : position + 1])
            return overwritten(content, position, flipped)
        case 1:
            return overwritten(content, position, rng.randbytes(width))
        case 2:
            return overwritten(content, position - position % width, edge(rng, width))
        case 3:
            return overwritten(
                content, position - position % width, content[source - source % width :][:length]
            )
        case 4:
            return overwritten(content, position, rng.choice([b"\0", b"\xff"]) * length)
        case 5:
            return content[: rng.choice([position, position, min(position, length), 0])]
        case 6:
            return content[:position] + content[position + length :]
    return content[:position] + content[source : source + length] + content[position:]


def make_case(format, seeds, number):
    """The same bytes for the same number."""
    rng = random.Random(f"{format.name} {number}")
    content, changes = rng.choice(seeds), rng.choice([1, 1, 1, 2, 3, 8])
    if format.mutations and rng.random() < 0.6:
        content, changes = rng.choice(format.mutations)(content, rng), rng.choice([0, 0, 0, 1])
    for _ in range(changes):
        content = mutate_bytes(content, rng)
    return content


def outcome(format, content, folder):
    """Either "read" or "refused". Any other end is an exception."""
    path = folder / f"case{format.suffix}"
    path.unlink(missing_ok=True)  # A map of the last case may still be alive.
    path.write_bytes(content)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            format.read(path)
            messages = []
        except JaxrtError as error:
            messages, cause = [str(error)], error
            while cause := cause.__cause__ or cause.__context__:
                assert not _is_out_of_memory(cause), f"it was refused only once memory ran out: {error}"
    for message in [*messages, *(str(warning.message) for warning in caught)]:
        assert message.replace("\n", "").isprintable(), f"a control character is in {message[:300]!r}"
    for warning in caught:
        assert warning.category is not RuntimeWarning, f"NumPy met a value that it should not have: {warning}"
    return "refused" if messages else "read"


def _is_out_of_memory(error):
    """Python's parser, which NumPy uses for headers, also raises MemoryError for deep nesting."""
    frames = traceback.extract_tb(error.__traceback__) if isinstance(error, MemoryError) else []
    return bool(frames) and not frames[-1].filename.endswith("ast.py")
