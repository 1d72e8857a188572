"""The errors and warnings that users see, and the escaping of text from their files."""

import os
import warnings


class JaxrtError(Exception):
    """Base of every expected failure. The message says where, what was found and what to do."""

    def __str__(self) -> str:
        return printable_lines(super().__str__())  # a library's own message may quote a file


class ModelError(JaxrtError):
    """A model file is damaged, or its graph contradicts itself."""


class UnsupportedError(JaxrtError):
    """A valid model or request needs something that jaxrt does not do."""


class DataError(JaxrtError):
    """Records or ranges are damaged, or do not fit the model."""


class JaxrtWarning(UserWarning):
    """The work went on, but its result deserves a look."""


def warn(message: str) -> None:
    warnings.warn(printable_lines(message), JaxrtWarning, stacklevel=3)


def printable(text: str) -> str:
    """Escape whatever a terminal would act on instead of showing."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def quoted(text: str | os.PathLike[str]) -> str:
    """A name or path as it appears in a message."""
    return f"'{printable(os.fspath(text))}'"
