"""List the differences between TFLite's schema and Circle's, so that one set of bindings serves both."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..graph import TensorType


@dataclass(frozen=True)
class Dialect:
    name: str
    identifier: bytes
    type_codes: Mapping[TensorType, int]
    details_tags: Mapping[str, int]
    debug_index_slot: int


CIRCLE = Dialect(
    name="Circle",
    identifier=b"CIR0",
    type_codes={type: type.value for type in TensorType},
    details_tags={"CustomQuantization": 1, "MXQuantization": 2, "BlockwiseQuantization": 3},
    debug_index_slot=6,
)
TFLITE = Dialect(
    name="TFLite",
    identifier=b"TFL3",
    type_codes={type: type.value for type in TensorType if type.value >= 0} | {TensorType.UINT4: 20},
    details_tags={"CustomQuantization": 1, "BlockwiseQuantization": 2},
    debug_index_slot=5,
)
TFLITE_VERSION = 3
DATA_FORMAT_SLOT = 5  # of a Circle subgraph; deprecated, so the bindings leave it out
EXTERNAL_BUFFER_SLOT = 10  # of a TFLite tensor, where Circle has the compression type
EXTENDED_CODE = 127  # in the one-byte operator code: look at the four-byte one
TARGETS = ("circle", "tflite")  # the two, as users name them
