"""A one-shot iterator's records, kept on disk for another pass."""

import os

import numpy as np
import pytest

from jaxrt import JaxrtError
from jaxrt.pipelines.records import open_records


def test_bad_records_keep_their_numbers_in_every_pass(model_of):
    given = iter([np.zeros(9), np.float32([1]), np.zeros(9), np.float32([3]), np.zeros(9)])
    with open_records(
        (x.reshape(1, -1) for x in given), model_of([1, 1]), skips_bad=True
    ).replayable() as records:
        assert records.count == 5
        for _ in range(2):
            bad = {}
            good = {batch.start: batch.inputs[0].item() for batch in records.batches(len, bad.__setitem__)}
            assert good == {1: 1, 3: 3} and list(bad) == [0, 2, 4] and "item 2" in bad[2]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_one_error(model_of, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "w+b"))  # noqa: SIM115
    records = open_records(iter([np.float32([1])]), model_of([1]))
    with pytest.raises(JaxrtError, match="Set TMPDIR"), records.replayable():
        pass
