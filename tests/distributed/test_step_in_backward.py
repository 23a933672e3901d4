import pytest
from distributed import backward_scenarios as scenarios


@pytest.mark.parametrize(
    ("name", "clipping"),
    [("LeanAdamW", {"max_grad_norm": 0.05}), ("GaLore", {"max_grad_norm": 0.05, "clip": "tensor"}), ("AdamSN", {})],
)
def test_every_rank_clips_and_skips_alike(ranks, name, clipping):
    ranks(3).run(scenarios.one_shards_spike_or_nan_is_every_ranks, name, **clipping)


def test_every_replica_clips_and_skips_alike(ranks):
    ranks(4).run(scenarios.one_shards_spike_or_nan_is_every_ranks, "LeanAdamW", "hsdp", max_grad_norm=0.05)


REENTRANT = pytest.param(
    "fsdp", True, marks=pytest.mark.needs_torch("2.7", "an FSDP2 that asks a CPU for no CUDA stream")
)


@pytest.mark.parametrize(("layout", "reentrant"), [("fsdp", False), REENTRANT, ("hsdp", None)])
def test_gradients_leave_memory_during_the_pass(ranks, layout, reentrant):
    ranks(4).run(scenarios.gradients_leave_memory_during_the_pass, layout, reentrant)


def test_a_loop_that_averages_gradients_itself(ranks):
    ranks(3).run(scenarios.replicas_are_warned_unless_they_average_in_hooks)


@pytest.mark.parametrize(("size", "layout"), [(3, "fsdp"), pytest.param(4, "tp", marks=pytest.mark.slow)])
def test_buckets_end_alike_on_uneven_shards(ranks, size, layout):
    ranks(size).run(scenarios.buckets_end_alike_on_uneven_shards, layout)


@pytest.mark.parametrize(("size", "layout"), [(3, "fsdp"), pytest.param(4, "hsdp", marks=pytest.mark.slow)])
def test_micro_batches_on_shards_end_where_one_process_ends(ranks, size, layout):
    ranks(size).run(scenarios.micro_batches_on_shards_end_where_one_process_ends, layout)


@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
def test_a_micro_step_is_ordered_before_the_next_all_gather(ranks, layout):
    ranks(4).run(scenarios.a_micro_step_is_ordered_before_the_next_all_gather, layout)


def test_float16_shards_under_a_loss_scale(ranks):
    ranks(3).run(scenarios.float16_shards_keep_what_the_scale_has_saved)
