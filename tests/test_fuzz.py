"""A short, seeded run of the fuzzer."""

import pytest
from fuzz import TARGETS, fuzz

ROUNDS = 200


@pytest.mark.timeout(600)  # the first run compiles the kernels again, with bounds checks
def test_damaged_input_is_read_or_refused_clearly():
    outcomes, failures = fuzz(TARGETS, ROUNDS)
    assert not failures, failures
    assert {target: counts.total() for target, counts in outcomes.items()} == dict.fromkeys(TARGETS, ROUNDS)
    # Damage must be neither always harmless nor always fatal. Of these two, nothing shows from outside.
    assert {target for target, counts in outcomes.items() if len(counts) < 2} <= {
        "mindrecord-db",
        "seek-points",
    }
