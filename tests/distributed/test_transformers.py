"""Trainer and the chunked loss on several ranks."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from frameworks.setting import batch, examples, llama
from torch.distributed.fsdp import fully_shard

import frugal_opt

pytest.importorskip("transformers")
pytest.importorskip("accelerate")


def test_a_trainer_that_has_evaluated_does_not_train_each_rank_alone(ranks, tmp_path):
    ranks(2).run(trainer_keeps_replicas_equal_or_refuses, str(tmp_path))


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_chunked_loss_with_the_head_sharded_as_accelerate_does(ranks, is_tied):
    ranks(2).run(chunked_loss_trains_as_the_ordinary_one, is_tied)


def test_the_chunked_loss_refuses_a_head_that_is_not_kept_gathered(ranks):
    ranks(2).run(resharded_head_is_refused)


def trainer_keeps_replicas_equal_or_refuses(folder):
    import transformers
    from accelerate.state import AcceleratorState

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

    rank = str(dist.get_rank())
    with mock.patch.dict(os.environ, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", RANK=rank, LOCAL_RANK=rank):
        try:
            assert_trains_together(configured(eval_on_start=True))
            (trainer := configured()).evaluate()
            try:
                assert_trains_together(trainer)  # as an older accelerate does
            except RuntimeError as error:
                assert "would train alone" in str(error) and trainer.state.global_step == 0
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)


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
