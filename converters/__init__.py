"""Other formats to and from ours."""

from .routes import convert
from .tza import read_tza, write_tza

__all__ = ["convert", "read_tza", "write_tza"]
