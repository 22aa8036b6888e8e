import pytest

from support.shared import needs_shared
from support.shared_cases import COUNTS, collected


@needs_shared
def test_the_counts_of_skipped_cases_are_current():
    if not collected:
        pytest.skip("none of the tests that it counts was collected")
    assert collected == {name: COUNTS[name] for name in collected}
