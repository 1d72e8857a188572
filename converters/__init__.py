"""Convert models, records, ranges and weights between other formats and ours."""

from .conversions import convert
from .tza import read_tza, write_tza

__all__ = ["convert", "read_tza", "write_tza"]
