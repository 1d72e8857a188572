from collections import Counter
from math import ceil

import pytest
from fuzz.cases import formats
from fuzz.watchdog import run_cases


@pytest.mark.parametrize("total", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_damaged_file_ends_in_a_result_or_one_error(total):
    known = formats()
    each = total / sum(format.share for format in known.values())
    outcomes = run_cases([(f.name, number) for f in known.values() for number in range(ceil(each * f.share))])
    faults = [
        f"python tests/fuzz/run.py {name} --case {number}\n{outcome}"
        for (name, number), outcome in outcomes.items()
        if outcome not in ("read", "refused")
    ]
    assert not faults, f"{len(faults)} cases fail, such as:\n\n" + "\n\n".join(faults[:10])
    refused = Counter(name for (name, _), outcome in outcomes.items() if outcome == "refused")
    assert set(refused) == set(known), "the mutations do a format no harm"
