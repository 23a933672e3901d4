import ctypes
import os

import pytest
from distributed import backward_ddp_scenarios as scenarios
from distributed import toy


@pytest.mark.parametrize("name", toy.some(toy.CLASSES, "LeanAdamW", "BAdam"))
def test_replicas_are_equal_and_end_where_one_process_ends(ranks, name):
    ranks(3).run(scenarios.replicas_end_where_one_process_ends, name)


def test_micro_batches_with_a_handle_that_came_before_the_wrapper(ranks):
    options = {"micro_batches": 3, "handle_first": True, "find_unused_parameters": True}
    ranks(3).run(scenarios.replicas_end_where_one_process_ends, "LeanAdamW", **options)


def test_rounds_stay_on_the_host(ranks):
    ranks(2).run(scenarios.rounds_have_a_group_of_their_own_beside_one_for_gpus)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_ranks_may_use_other_parameters_in_another_order(ranks, size, is_checkpointed):
    ranks(size).run(scenarios.any_order_and_unused_parameters, is_checkpointed)


@pytest.mark.parametrize("static_graph", [False, True])
def test_accumulation_stays_exact_and_ddp_gets_its_averaging_back(ranks, static_graph):
    ranks(2).run(scenarios.exact_accumulation_another_optimizer_and_the_way_back, static_graph)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_a_loss_scale_and_a_weight_that_a_segment_reads_again(ranks, wrap, reentrant):
    ranks(2).run(scenarios.a_scaled_loss_and_a_recomputed_read_end_as_in_one_process, wrap, reentrant)


def test_one_ranks_nan_is_skipped_by_all(ranks):
    ranks(2).run(scenarios.one_ranks_nan_is_skipped_by_all)


def test_ranks_that_are_out_of_step_raise_before_a_weight_moves(ranks):
    ranks(2).run(scenarios.a_rank_that_leaves_out_a_pass_is_noticed)


def test_a_discarded_optimizer_gives_the_wrapper_back(ranks):
    ranks(2).run(scenarios.a_discarded_optimizer_gives_the_wrapper_back)


def test_what_cannot_be_served_is_refused(ranks):
    ranks(2).run(scenarios.what_cannot_be_served_is_refused)


@pytest.mark.skipif(os.name != "posix" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc")
@pytest.mark.parametrize("handle_first", [False, True])
def test_averaging_overlaps_the_pass_and_holds_few_gradients(ranks, handle_first):
    ranks(2).run(scenarios.averaging_overlaps_the_pass_and_holds_few_gradients, handle_first)
