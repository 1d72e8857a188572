"""Mutations that know HDF5: of the fields of its structures, and of what the file holds."""

import io
import re

import h5py
import numpy as np
from fuzz.cases import edge, overwritten

# Signatures, and the start of a version 1 object header, which has none.
_STRUCTURE = re.compile(
    rb"\x89HDF|TREE|HEAP|SNOD|GCOL|OHDR|OCHK|FRHP|FHDB|BTHD|BTLF|FAHD|FADB|\x01\0[\x01-\x10]\0\x01\0\0\0"
)
_ODD_VALUES = [
    np.float32(1),
    np.float64([1e300, -1e300]),
    np.float32([np.nan, np.inf]),
    np.float32([2, 1]),
    np.int64([-1, 2**62]),
    np.int64(-3),
    np.int64(2**62),
    np.uint64([2**64 - 1]),
    np.zeros((0, 3), "f"),
    np.ones((2, 3, 4), "u1"),
    np.ones(2, np.longdouble),
    np.ones(2, "c8"),
    np.ones(3, "?"),
    np.zeros(2, [("column", "f4"), ("x", "S3")]),
    np.bytes_(b"\x1b[2J"),
    np.array([b"[" * 3000]),
    np.array([b"[1, {}, null]"]),
    "\x1b]0;text\x07",
    h5py.Empty("f"),
]
_NAMES = ["0", "1", "07", "run_0", "run_999999999", "op_0", "\x1b[31m", "9" * 5000, "\u0663", "version"]


def change_field(content, rng):
    """Give a field of some structure an extreme value, or point it at another structure or at its own."""
    starts = [match.start() for match in _STRUCTURE.finditer(content)]
    start, width = rng.choice(starts), rng.choice([1, 2, 4, 8, 8])
    position = start + width * rng.randrange(rng.choice([32, 64, 160]) // width)
    address = rng.choice([start, rng.choice(starts)]).to_bytes(8, "little")
    return overwritten(content, position, address if width == 8 and rng.random() < 0.5 else edge(rng, width))


def change_object(content, rng):
    """A sound HDF5 file with one object or attribute that should not be there."""
    image = io.BytesIO(content)
    with h5py.File(image, "r+") as file:
        paths = []
        file.visit(paths.append)
        path = rng.choice(paths)
        item, kind = file[path], rng.randrange(10)
        if kind == 0:
            item.attrs[rng.choice([*item.attrs, "rawData"])] = rng.choice(_ODD_VALUES)
        elif kind == 1:
            item.parent[rng.choice([name for name in _NAMES if name not in item.parent])] = item
        else:
            values = item[()] if isinstance(item, h5py.Dataset) else np.ones(2, "f")
            del file[path]
            _replace(file, path, np.array(values), kind, rng)
    return image.getvalue()


def _replace(file, path, values, kind, rng):
    match kind:
        case 2:
            file[path] = rng.choice(_ODD_VALUES)
        case 3:
            links = [h5py.SoftLink(f"/{path}"), h5py.SoftLink("/absent"), h5py.ExternalLink("absent.h5", "/")]
            file[path] = rng.choice([*links, file["/"], file[path.rpartition("/")[0] or "/"], np.dtype("f")])
        case 4:
            shape = (rng.choice([2**20, 2**29, 2**40]), *values.shape[1:])
            file.create_dataset(path, shape, values.dtype, chunks=rng.choice([None, (1,) * len(shape)]))
        case 5:
            file.create_dataset(path, values.shape or (1,), values.dtype, external=[("absent", 0, 1 << 20)])
        case 6 if values.size:
            field = values[rng.choice(values.dtype.names)] if values.dtype.names else values
            field.flat[rng.randrange(values.size)] = np.array(rng.choice([-1, 0, 7, 2**31 - 1])).astype(
                field.dtype
            )
            file[path] = values
        case 7 if values.ndim:
            file[path] = rng.choice([values[1:], values[::-1], values[None], np.concatenate([values] * 2)])
        case 8:
            file.create_group(path)


MUTATIONS = [change_field, change_field, change_object]
