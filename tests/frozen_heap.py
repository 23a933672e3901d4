"""A fixture for a conftest.py to import."""

import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Each measured run collects garbage, and walking the libraries' objects takes longer than a micro run does."""
    gc.freeze()
    yield
    gc.unfreeze()
