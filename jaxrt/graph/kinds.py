"""Families of operators, by what they do to values. Each set includes the one before it."""


def kinds(words: str) -> frozenset[str]:
    return frozenset(words.split())


RESHAPING = kinds("RESHAPE SQUEEZE EXPAND_DIMS")
"""The output is the first input's values, in their order."""

REARRANGING = RESHAPING | {"TRANSPOSE"}
"""The output is the first input's values, in any order."""

COPYING = REARRANGING | kinds("SLICE STRIDED_SLICE TILE BROADCAST_TO")
"""The output holds values of the first input, from fixed positions."""

SELECTING = COPYING | kinds(
    """SPLIT SPLIT_V UNPACK PACK CONCATENATION GATHER GATHER_ND PAD PADV2 MIRROR_PAD DEPTH_TO_SPACE
    SPACE_TO_DEPTH BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND REVERSE_V2 RESIZE_NEAREST_NEIGHBOR MAX_POOL_2D
    REDUCE_MAX REDUCE_MIN MAXIMUM MINIMUM RELU"""
)
"""Every output value is zero or a value of some input."""

TABLE_POSITION = {"GATHER": 0, "EMBEDDING_LOOKUP": 1}
"""The operators that look up rows, and which of their inputs is the table."""

MASK_LEVEL = -9e3
"""An attention mask adds at most this. -10000 is the mildest in common use, and a percentile shortens it."""
