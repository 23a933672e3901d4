"""Trainer and the chunked loss on several ranks."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from core.support import assert_same
from frameworks.setting import batch, classes, examples, llama, options_for
from torch.distributed.fsdp import FSDPModule, fully_shard

import frugal_opt

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.7", reason="accelerate 1.12 cannot shard on torch 2.6")


def test_a_trainer_that_has_evaluated_does_not_train_each_rank_alone(ranks, tmp_path):
    ranks(2).run(trainer_keeps_replicas_equal_or_refuses, str(tmp_path))


@needs_fsdp2
@pytest.mark.parametrize("kind", [pytest.param("FULL", marks=pytest.mark.slow), "SHARDED"])
@classes("BAdam")
def test_trainer_under_fsdp2_accumulates_and_resumes(ranks, tmp_path, name, kind):
    ranks(2).run(fsdp2_trainer_matches_ddp_and_resumes, str(tmp_path), name, kind, False, 2)


@needs_fsdp2
@pytest.mark.slow
@classes()
def test_trainer_under_fsdp2_steps_in_backward(ranks, tmp_path, name):
    ranks(2).run(fsdp2_trainer_matches_ddp_and_resumes, str(tmp_path), name, "FULL", True, 1)


@needs_fsdp2
@pytest.mark.parametrize("kind", ["FULL", pytest.param("SHARDED", marks=pytest.mark.slow)])
@classes("LeanAdamW")
def test_trainer_under_fsdp2_steps_in_micro_batches(ranks, tmp_path, name, kind):
    if name == "LeanMuon":
        ranks(2).run(fsdp2_trainer_refuses_micro_batches, str(tmp_path), name)
    else:
        ranks(2).run(fsdp2_trainer_matches_ddp_and_resumes, str(tmp_path), name, kind, True, 3)


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_chunked_loss_with_the_head_sharded_as_accelerate_does(ranks, is_tied):
    ranks(2).run(chunked_loss_trains_as_the_ordinary_one, is_tied)


def test_the_chunked_loss_refuses_a_head_that_is_not_kept_gathered(ranks):
    ranks(2).run(resharded_head_is_refused)


def trainer_keeps_replicas_equal_or_refuses(folder):
    import transformers

    def configured(**arguments):
        args = transformers.TrainingArguments(
            folder, max_steps=2, save_strategy="no", use_cpu=True, disable_tqdm=True, report_to=[], **arguments
        )
        trainer = transformers.Trainer(llama(), args, train_dataset=examples(), eval_dataset=examples(4))
        frugal_opt.configure_trainer(trainer)
        return trainer

    def assert_trains_together(trainer):
        trainer.train()
        mine = trainer.model.lm_head.weight.detach()
        dist.broadcast(firsts := mine.clone(), 0)
        assert torch.equal(mine, firsts) and not torch.equal(mine, llama().lm_head.weight)

    with as_under_torchrun():
        assert_trains_together(configured(eval_on_start=True))
        (trainer := configured()).evaluate()
        try:
            assert_trains_together(trainer)  # as an older accelerate does
        except RuntimeError as error:
            assert "would train alone" in str(error) and trainer.state.global_step == 0


@contextlib.contextmanager
def as_under_torchrun():
    from accelerate.state import AcceleratorState, GradientState

    rank = str(dist.get_rank())
    with mock.patch.dict(os.environ, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", RANK=rank, LOCAL_RANK=rank):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def trained(folder, name, kind, in_backward, passes, checkpoint=None):
    """Under FSDP2 with that kind of state dict, or else under DDP. An epoch has 8 batches, so 3 leave a short group."""
    import transformers
    from accelerate import DistributedType, PartialState

    sharding = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": f"{kind}_STATE_DICT"}} if kind else {}
    steps = {"max_steps": 3, "save_steps": 2, "gradient_accumulation_steps": passes, "per_device_train_batch_size": 2}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_steps": 1}
    with as_under_torchrun():
        args = transformers.TrainingArguments(
            folder, learning_rate=3e-3, max_grad_norm=0.5, **steps, **quiet, **sharding
        )
        if kind:  # accelerate shards only what it takes for GPUs
            PartialState._shared_state["distributed_type"] = DistributedType.MULTI_GPU
        trainer = transformers.Trainer(llama().double(), args, train_dataset=examples())
        frugal_opt.configure_trainer(trainer, name, step_in_backward=in_backward, **options_for(name))
        held = []
        trainer.model.register_forward_pre_hook(lambda model, _: held.append(gradients_in(model)), prepend=True)
        trainer.train(checkpoint)
        params = [param.full_tensor() if kind else param for param in trainer.model.parameters()]
    assert any(held) == (passes > 1 and not in_backward)
    return params, [entry["grad_norm"] for entry in trainer.state.log_history if "grad_norm" in entry]


def gradients_in(model):
    """FSDP2 keeps those that it has not reduced on parameters of its own."""
    states = [module._get_fsdp_state() for module in model.modules() if isinstance(module, FSDPModule)]
    hidden = [each for state in states if (group := state._fsdp_param_group) for each in group.fsdp_params]
    whole = [each._unsharded_param for each in hidden if hasattr(each, "_unsharded_param")]
    return sum(param.grad is not None for param in (*model.parameters(), *whole))


def fsdp2_trainer_matches_ddp_and_resumes(folder, name, kind, *mode):
    unbroken = trained(f"{folder}/unbroken", name, kind, *mode)
    assert Path(folder, "unbroken/checkpoint-2/optimizer_0").is_dir() == (kind == "SHARDED")
    assert_same(trained(f"{folder}/resumed", name, kind, *mode, f"{folder}/unbroken/checkpoint-2"), unbroken)
    assert not torch.equal(unbroken[0][-1], llama().double().lm_head.weight)
    torch.testing.assert_close(unbroken, trained(f"{folder}/ddp", name, None, *mode))


def fsdp2_trainer_refuses_micro_batches(folder, name):
    with pytest.raises(ValueError, match=r"orthogonalised.*LeanAdamW"):
        trained(folder, name, "FULL", True, 2)


def sharded_llama(is_chunked, is_tied=False, reshards=False):
    model = llama(tie_word_embeddings=is_tied)
    if is_chunked:
        frugal_opt.chunk_loss(model)
    mesh, body = dist.init_device_mesh("cpu", (dist.get_world_size(),)), model.model
    for part in (*body.layers, *[body.embed_tokens] * (not is_tied)):
        fully_shard(part, mesh=mesh)
    fully_shard([body.norm, *[body.embed_tokens] * is_tied, model.lm_head], mesh=mesh, reshard_after_forward=reshards)
    return fully_shard(model, mesh=mesh)


def chunked_loss_trains_as_the_ordinary_one(is_tied):
    def two_passes(model):
        for number in range(2):
            model(**batch(2 * number + dist.get_rank())).loss.backward()

    def gradients_and_micro_stepped_weights(model):
        two_passes(model)
        gradients = [param.grad.full_tensor() for param in model.parameters()]
        model.zero_grad()
        optimizer = frugal_opt.SGDSM(model, lr=0.1, projection="random")
        handle = frugal_opt.step_in_backward(optimizer, 1.0, micro_batches=2)
        two_passes(model)
        optimizer.step()
        handle.remove()
        return gradients, [param.full_tensor() for param in model.parameters()]

    models = (sharded_llama(is_chunked, is_tied) for is_chunked in (True, False))
    torch.testing.assert_close(*map(gradients_and_micro_stepped_weights, models))


def resharded_head_is_refused():
    with pytest.raises(RuntimeError, match="reshard_after_forward=False"):
        sharded_llama(is_chunked=True, reshards=True)(**batch(0))
