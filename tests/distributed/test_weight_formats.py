"""Corrections and packed weights on several ranks."""

import pytest
from distributed import format_scenarios as scenarios


@pytest.mark.parametrize("in_backward", [False, True])
def test_packed_replicas_start_alike_and_train_as_one_process_does(ranks, in_backward):
    ranks(2).run(scenarios.packed_replicas_train_as_one_process, in_backward)


def test_packed_weights_refuse_fsdp_in_either_order(ranks):
    ranks(2).run(scenarios.packed_weights_refuse_sharding)


@pytest.mark.parametrize(("size", "layout"), [(3, "fsdp"), (4, "tp")])
def test_corrected_shards_take_one_processs_steps_and_resume_from_a_folder(ranks, size, layout, tmp_path):
    ranks(size).run(scenarios.corrected_shards_match_and_resume, layout, tmp_path)
