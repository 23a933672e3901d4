import json

import pytest

from benchmarks.common.defaults import own_defaults
from benchmarks.sweeps.command import RESULTS


@pytest.mark.parametrize("path", sorted(RESULTS.glob("*.json")), ids=lambda path: path.name)
def test_kept_measurements_are_of_todays_defaults(path):
    results = json.loads(path.read_bytes())
    for each in (results, *results.get("later", ())):
        assert each["defaults"] == own_defaults(), "a default has changed: measure again"
