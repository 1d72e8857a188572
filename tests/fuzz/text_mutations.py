"""Mutations that know text, JSON, and NumPy's headers and archives."""

import io
import json
import re
import zipfile

from fuzz.cases import edge, mutate_bytes, overwritten

_WORDS = [
    *["", "-1", "0", "1e999", "nan", "1.5", "9" * 30, "9" * 5000, "0x1p99999", "1,5", "\u0663", "\u00b2"],
    *['"', "'", "#", "%", "%(x)s", "[", "=", "\t", "\r", "\0", "\x1b[2J", "\x9b", "\u202e", "\ud800"],
    *["~", "~nobody/x", ".", "..", "a" * 5000, "a " * 39, "1 " * 3000, "," * 3000, " " * 20_000 + "x"],
]
_JSON_VALUES = [None, True, -1, 1e308, 10**400, "", "\x1b[2J", "\ud800", "int16", [], [[]], [1], {}, {"a": 1}]
_HEADER_VALUES = {
    "descr": ["'O'", "'<U9'", "'|V0'", "'|S0'", "'<M8[s]'", "'>c32'", "'(2,)f4'", "[('a', 'f4')]", "()", "7"],
    "fortran_order": ["True", "1", "None", "{[]}", "(" * 300],
    "shape": ["()", "(-1,)", "(True, 2)", "(0, 2**70)", f"(0, {2**70})", f"({2**40}, 0)", f"({'1,' * 70})"],
}


def change_word(content, rng):
    parts = re.split(r"([\s,;=:]+)", content.decode(json.detect_encoding(content), "replace"))
    position, word = rng.randrange(len(parts)), rng.choice([*_WORDS, *rng.choices(parts, k=8)])
    parts[position] = rng.choice([word, word + parts[position], parts[position] + word])
    return "".join(parts).encode(rng.choice(["utf-8"] * 6 + ["utf-16", "utf-32-be"]), "surrogatepass")


def change_lines(content, rng):
    lines = content.splitlines(keepends=True)
    return b"".join(rng.choices(lines, k=rng.randrange(2 * len(lines))))


def change_json(content, rng):
    def places(value):
        keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
        return [place for key in keys for place in [(value, key), *places(value[key])]]

    root = [json.loads(content)]
    holder, key = rng.choice(places(root))
    holder[key] = rng.choice([*_JSON_VALUES, "NESTED"])
    depth = rng.choice([50, 900, 100_000])
    return json.dumps(root[0]).replace('"NESTED"', "[" * depth + "]" * depth).encode()


def change_npy(content, rng):
    """Another value in the header of an .npy file, or of one in an archive."""
    if content.startswith(b"PK"):
        return _repacked(content, rng, change_npy)
    if not content.startswith(b"\x93NUMPY"):
        return change_word(content, rng)
    key, end = rng.choice(list(_HEADER_VALUES)), content.index(b"\n") + 1
    value = rng.choice(_HEADER_VALUES[key])
    header = content[10:end].replace(b"}", f"'{key}': {value}}}".encode())
    return content[:8] + len(header).to_bytes(2, "little") + header + content[end:] * rng.randrange(2)


def change_archive(content, rng):
    """Damage inside a member whose checksum is right, or in a field of the archive."""
    starts = [match.start() for match in re.finditer(rb"PK(\x01\x02|\x03\x04|\x05\x06)", content)]
    if not starts:
        return mutate_bytes(content, rng)
    if rng.random() < 0.3:
        return _repacked(content, rng, mutate_bytes)
    return overwritten(content, rng.choice(starts) + 2 * rng.randrange(2, 23), edge(rng, rng.choice([2, 4])))


def _repacked(content, rng, change):
    image = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(image, "w") as new:
        chosen = rng.choice(old.infolist())
        method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
        for member in old.infolist():
            inside = old.read(member)
            new.writestr(member, change(inside, rng) if member is chosen else inside, method)
    return image.getvalue()


TEXT = [change_word, change_word, change_word, change_lines]
