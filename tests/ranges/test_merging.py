from dataclasses import replace

import numpy as np
import pytest
from range_tables import assert_same, chain_ranges, mixed_graph, ranges_for

from jaxrt import DataError, JaxrtWarning, Ranges
from jaxrt.cli.main import main

WHOLE = ranges_for(mixed_graph(), runs=12)


def shard(rows):
    return replace(WHOLE, minima=WHOLE.minima[rows], maxima=WHOLE.maxima[rows], records=WHOLE.records[rows])


def test_shards_in_any_order_give_the_whole(tmp_path):
    paths = [str(tmp_path / f"{i}.h5") for i in (2, 0, 1)]
    for path, first in zip(paths, (2, 0, 1), strict=True):
        shard(slice(first, None, 3)).save(path, runs=first != 0)
    assert main(["merge", *paths, "-o", str(tmp_path / "all.h5")]) == 0
    assert_same(Ranges.load(tmp_path / "all.h5"), replace(WHOLE, left_out=3 * WHOLE.left_out))


def test_an_empty_shard_adds_nothing(tmp_path):
    replace(shard(slice(0)), left_out=0 * WHOLE.left_out).save(tmp_path / "empty.h5")
    assert_same(Ranges.merge(tmp_path / "empty.h5", WHOLE), WHOLE)


def test_gaps_are_named():
    parts = shard([7, 9]), shard([1, 2, 3])
    with pytest.raises(DataError, match=r"no part holds record 0, 4 to 6, 8\..*--allow-missing"):
        Ranges.merge(*parts)
    assert Ranges.merge(*parts, allow_missing=True).records.tolist() == [1, 2, 3, 7, 9]


def test_overlaps_are_refused_unless_renumbered():
    parts = shard([9]), shard([2, 3, 4, 7]), shard([0, 3, 4, 7])
    with pytest.raises(DataError, match="part 1 and part 2 both hold record 3 to 4, 7"):
        Ranges.merge(*parts)
    with pytest.raises(DataError, match="3 of the 4 runs of part 2 are already in the earlier parts"):
        Ranges.merge(*parts, renumber=True)
    with pytest.warns(JaxrtWarning, match="not added again"):
        assert_same(Ranges.merge(WHOLE, WHOLE, renumber=True), WHOLE)
    merged = Ranges.merge(*parts, renumber=True, allow_repeats=True)
    assert merged.records.tolist() == list(range(9))
    np.testing.assert_array_equal(merged.maxima, np.concatenate([part.maxima for part in parts]))


def test_other_models_are_refused():
    anonymous = [replace(chain_ranges(2, operators), fingerprint=None) for operators in (3, 4)]
    for parts, message in [
        ((WHOLE, ranges_for(mixed_graph(weight=3))), "different models"),
        (anonymous, "different models"),
        ((WHOLE, replace(WHOLE, fingerprint=None)), "only one says which model"),
        ((), "nothing to merge"),
    ]:
        with pytest.raises(DataError, match=message):
            Ranges.merge(*parts, renumber=True)
