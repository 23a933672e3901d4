import pytest
from distributed import scenarios

from benchmarks import communication


@pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("name", communication.SETTINGS)
def test_the_computed_bytes_are_the_bytes_sent(ranks, name, size):
    ranks(size).run(scenarios.traffic_is_as_computed, name)
