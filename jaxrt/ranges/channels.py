"""The extremes of each channel of a tensor, which is each position along its last axis."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Channels:
    """Over all records. A channel with no finite value has NaN, from record -1."""

    minima: np.ndarray
    maxima: np.ndarray
    min_records: np.ndarray
    max_records: np.ndarray


def channels_of(
    minima: np.ndarray, maxima: np.ndarray, min_records: np.ndarray, max_records: np.ndarray
) -> Channels:
    """From tables [candidates, channels]. Of equal extremes, the lowest record's is kept."""
    lows, low_records = _lowest(minima, min_records)
    highs, high_records = _lowest(-maxima, max_records)
    return Channels(lows, -highs, low_records, high_records)


def joined(first: Channels, second: Channels) -> Channels | None:
    """None if the last axis changes its length, for then it holds no channels."""
    if len(first.minima) != len(second.minima):
        return None
    return channels_of(*map(np.stack, zip(vars(first).values(), vars(second).values(), strict=True)))


def renumbered(channels: Channels, records: np.ndarray, first: int) -> Channels:
    """With the ascending `records` numbered from `first` on."""
    lows, highs = (
        np.where(held < 0, held, first + np.searchsorted(records, held))
        for held in (channels.min_records, channels.max_records)
    )
    return Channels(channels.minima, channels.maxima, lows, highs)


def _lowest(values: np.ndarray, records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    lowest = np.fmin.reduce(np.where(np.isfinite(values), values, np.float32(np.nan)), axis=0)
    holders = np.where(values == lowest, records, np.iinfo(np.int64).max).min(axis=0)
    return lowest, np.where(np.isnan(lowest), -1, holders)
