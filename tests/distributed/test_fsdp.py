import pytest
import torch
from distributed import muon_scenarios, scenarios, toy
from distributed.toy import some

from frugal_opt.backends import OLDEST_TRITON

slow = pytest.mark.slow

# The other classes run the same kernels with other scalars.
EACH_KERNEL = ("LeanAdamW", "AdamSN", "RMSPropSN", "Frugal", "GaLore", "PartitionedOptimizer")
FUSED = [{"LeanMuon": "LeanMuon-32-bit"}.get(name, name) for name in toy.CLASSES]


# Each of these exchanges the same sums as one that is not listed.
REPEATS = {"AdaGradSN", "AdaGradSNSM", "SGDSM", "GaLoreAdamW", "BAdam-random", "Frugal-power", "Frugal-random"}
REPEATS |= {"AdamSNSM-row", "LeanMuon-no-momentum"}


def on_sizes(names):
    """Three ranks give uneven and empty shards."""
    return [
        pytest.param(size, name, marks=slow) if size == 2 or name in REPEATS else (size, name)
        for name in names
        for size in (3, 2)
    ]


@pytest.mark.parametrize(("size", "name"), on_sizes(toy.SETTINGS))
def test_ends_where_one_process_ends(ranks, size, name):
    ranks(size).run(scenarios.sharded_training_matches, name)


@pytest.mark.parametrize("name", some(toy.SETTINGS, "LeanAdamW", "LeanMuon", "Frugal", "Frugal-svd"))
def test_hsdp(ranks, name):
    ranks(4).run(scenarios.sharded_training_matches, name, "hsdp")


@pytest.mark.parametrize(
    "name",
    some(toy.SETTINGS, "LeanAdamW", "BAdam", "Frugal-svd", "Frugal-coordinates", "GaLore-both", "AdamSNSM-guarded-svd"),
)
def test_tensor_parallel(ranks, name):
    if name in ("LeanMuon", "AdamSN-4-bit"):  # a shard of 35 columns would cut a block
        ranks(4).run(muon_scenarios.a_cut_through_a_block_is_refused, name)
    else:
        ranks(4).run(scenarios.sharded_training_matches, name, "tp")


@pytest.mark.parametrize("name", ["LeanMuon", "LeanMuon-32-bit", "AdamSN-4-bit"])
def test_matrices_cut_along_both_sides(ranks, name):
    ranks(4).run(muon_scenarios.cuts_along_both_sides_match, name)


@pytest.mark.parametrize(("size", "mesh"), [(3, "fsdp"), pytest.param(4, "tp", marks=slow)])
def test_every_mode_of_a_sharded_tensor(ranks, size, mesh):
    ranks(size).run(scenarios.tuckers_form_matches, mesh)


def test_each_matrix_is_orthogonalised_once_and_the_work_is_even(ranks):
    ranks(3).run(muon_scenarios.each_matrix_is_orthogonalised_once)


def test_bfloat16_operands_come_back_bit_for_bit(ranks):
    ranks(3).run(muon_scenarios.bfloat16_is_the_same_on_even_shards)


def test_more_ranks_than_rows_or_matrices(ranks):
    ranks(3).run(muon_scenarios.an_empty_shard_matches)
    ranks(3).run(muon_scenarios.conversion_into_an_empty_shard)


@pytest.mark.parametrize("name", some(toy.CLASSES, "LeanAdamW", "LeanMuon", "BAdam", "GaLore"))
def test_step_in_backward(ranks, name):
    ranks(3).run(scenarios.sharded_training_matches, name, in_backward=True)


@pytest.mark.parametrize("clip", ["global", "tensor"])
def test_clipping_in_backward_sees_the_whole_gradient(ranks, clip):
    ranks(3).run(scenarios.clipping_in_backward_matches, clip)


@pytest.mark.parametrize("name", [*some(FUSED, *EACH_KERNEL), "Frugal-columns", "Frugal-rows", "Frugal-power"])
def test_cpu_kernels_run_on_local_shards(ranks, name):
    ranks(3).run(scenarios.fused_backend_matches, name, "cpu")


@pytest.mark.parametrize(
    ("size", "name", "layout"), [(3, "AdamSN-guarded", "fsdp"), (3, "LeanAdamW-short", "fsdp"), (4, "LeanAdamW", "tp")]
)
def test_guarded_kernels_run_on_a_share_of_the_columns(ranks, size, name, layout):
    ranks(size).run(scenarios.fused_backend_matches, name, "cpu", layout, steps=range(12))


def test_an_empty_shard_keeps_the_order_of_the_sums(ranks):
    ranks(3).run(scenarios.an_empty_shard_keeps_the_order_of_the_sums)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is for machines with no GPU")
@pytest.mark.parametrize("name", some([*FUSED, "Frugal-columns", "Frugal-rows", "Frugal-power"], "LeanAdamW"))
def test_triton_kernels_run_on_local_shards(ranks, name):
    pytest.importorskip("triton", minversion=OLDEST_TRITON)
    ranks(3).run(scenarios.fused_backend_matches, name, "triton", steps=range(3))


@pytest.mark.parametrize(
    ("size", "layout", "backend"),
    [(3, "fsdp", "torch"), (3, "fsdp", "auto"), (4, "tp", "auto"), pytest.param(4, "tp", "torch", marks=slow)],
)
@pytest.mark.parametrize("name", ["AdamSN", "Frugal-columns"])
def test_rounding_noise_does_not_depend_on_the_ranks(ranks, name, size, layout, backend):
    ranks(size).run(scenarios.rounding_noise_is_the_same, name, layout, backend=backend)


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", some(toy.CLASSES, "LeanAdamW", "BAdam"))
def test_mixed_precision_and_offload(ranks, name, offload):
    ranks(2).run(scenarios.policies_match, name, offload)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("name", toy.CLASSES)
def test_mixed_precision_and_offload_on_gpus(ranks, name, offload):
    ranks(min(2, torch.cuda.device_count()), "nccl").run(scenarios.policies_match, name, offload, "cuda")


@pytest.mark.parametrize("name", some(toy.CLASSES, *toy.CLASSES.keys() - REPEATS))
def test_only_bases_and_vectors_are_replicated(ranks, name):
    ranks(3).run(scenarios.state_is_sharded, name)


@pytest.mark.parametrize("name", ["LeanAdamW", "LeanAdamW-short", "AdamSN", "AdamSNSM"])
def test_reductions_are_batched_and_nothing_is_gathered(ranks, name):
    ranks(3).run(scenarios.reductions_are_batched_and_nothing_is_gathered, name)


def test_one_bad_shard_postpones_the_refresh_everywhere(ranks):
    ranks(2).run(scenarios.one_bad_shard_postpones_the_refresh_everywhere)


def test_step_in_backward_with_offload(ranks):
    ranks(2).run(scenarios.stepping_in_backward_matches_ordinary_steps, "LeanAdamW", offload=True)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", [False, True])
def test_step_in_backward_on_gpus(ranks, offload):
    pool = ranks(min(2, torch.cuda.device_count()), "nccl")
    pool.run(scenarios.stepping_in_backward_matches_ordinary_steps, "LeanAdamW", offload, "cuda")


@pytest.mark.parametrize("name", ["LeanAdamW", "LeanMuon-32-bit", "AdamSN", "GaLore", "Frugal-topk", "Frugal-svd"])
def test_rows_interleaved_between_ranks(ranks, name):
    ranks(2).run(scenarios.interleaved_shards_match, name, dim=0)


def test_any_interleaving_of_a_dense_parameter(ranks):
    ranks(2).run(scenarios.interleaved_shards_match, "LeanAdamW", dim=1, role="dense")


def test_a_ranks_own_matrix_has_no_say_in_a_refresh(ranks):
    ranks(2).run(scenarios.a_ranks_own_matrix_has_no_say_in_a_refresh)
