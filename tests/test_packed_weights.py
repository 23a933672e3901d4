"""Weights in a byte and a half."""

import copy
import gc
import io
import json
import pickle
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

import frugal_opt

BF16 = torch.bfloat16
TOKENS = torch.randint(200, (2, 12), generator=torch.Generator().manual_seed(0))


def llama(dtype=torch.float32, tied=False):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 99, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=200, tie_word_embeddings=tied, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def gpt2(dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=200, n_positions=32, n_embd=64, n_layer=1, n_head=2)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def layer(dtype=BF16, shape=(70, 131), bits=12):
    torch.manual_seed(0)
    return frugal_opt.pack_weights(nn.Linear(*shape[::-1], dtype=dtype), bits)


def train(model, optimizer, steps, passes=1):
    for _ in range(steps):
        for _ in range(passes):
            (loss := model(input_ids=TOKENS, labels=TOKENS).loss).div(passes).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def values(model):
    return [param.detach().double() for param in model.parameters()]


def through_a_file(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize(("bits", "size"), [(12, 1.53125), (16, 2.03125)])
def test_a_packed_weight_is_small_and_finer_than_bfloat16(bits, size):
    weight = (plain := nn.Linear(128, 64, bias=False)).weight.detach().normal_().clone()
    frugal_opt.pack_weights(plain, bits)
    assert sum(part.nbytes for part in plain.weight.parts) == size * weight.numel()
    assert (plain.weight - weight).std() < (weight.bfloat16() - weight).std() / 2 ** (bits - 11)


@pytest.mark.parametrize("build", [llama, gpt2, lambda: llama(tied=True)])
@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_loss_and_gradients_are_those_of_the_visible_weights(build, is_mixed, is_chunked, monkeypatch):
    monkeypatch.setattr("frugal_opt.packed_weight.piece_size", lambda device: 4096)
    packed, plain = frugal_opt.pack_weights(build()), build()
    for own, other in zip(packed.parameters(), plain.parameters(), strict=True):
        other.data = own.detach().values(is_visible=True) if own.ndim == 2 else other.data
    losses = []
    for model in (packed, plain):
        if is_chunked:
            frugal_opt.chunk_loss(model)
        with torch.autocast("cpu", enabled=is_mixed):
            losses.append(model(input_ids=TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
    torch.testing.assert_close(*losses, rtol=1e-3 if is_mixed else 1e-6, atol=0)
    for own, other in zip(packed.parameters(), plain.parameters(), strict=True):
        assert type(own.grad) is torch.Tensor
        assert (own.grad - other.grad).norm() <= (0.02 if is_mixed else 1e-5) * other.grad.norm()


@pytest.mark.parametrize("build", [llama, gpt2])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_the_backward_pass_keeps_no_expanded_weight(build, is_mixed):
    model, kept = frugal_opt.pack_weights(build()), []
    shapes = {tuple(sorted(param.shape)) for param in model.parameters() if param.ndim == 2}
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor
    )
    with hooks, torch.autocast("cpu", enabled=is_mixed):
        model(input_ids=TOKENS)
    assert not [each for each in kept if type(each) is torch.Tensor and tuple(sorted(each.shape)) in shapes]


def test_neither_the_chunked_loss_nor_the_step_expands_a_whole_matrix(monkeypatch):
    class Largest(TorchDispatchMode):
        found = []  # noqa: RUF012

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if any(kind is not torch.Tensor for kind in types):
                return NotImplemented  # so that what the weight does in its place comes here
            result = func(*args, **kwargs or {})
            is_new = isinstance(result, torch.Tensor) and not func._schema.returns[0].alias_info and not result.is_meta
            self.found += [func] * (is_new and result.is_floating_point() and result.numel() == 200 * 64)
            return result

    for module in ("packed_weight", "specs.view"):
        monkeypatch.setattr(f"frugal_opt.{module}.piece_size", lambda device: 4096)
    frugal_opt.chunk_loss(model := frugal_opt.pack_weights(llama()))
    train(model, optimizer := frugal_opt.LeanAdamW(model), 1)
    with Largest() as seen:
        loss = model(input_ids=TOKENS, labels=TOKENS).loss
    loss.backward()
    with seen:
        optimizer.step()
    assert not seen.found


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", ["LeanAdamW", "LeanMuon", "AdamSNSM"])
def test_it_learns_as_the_plain_model_does(name, dtype):
    losses = []
    for model in (frugal_opt.pack_weights(llama(dtype, tied=True)), llama(dtype, tied=True).float()):
        losses.append(train(model, getattr(frugal_opt, name)(model, 1e-3), 8))
    assert losses[0] == pytest.approx(losses[1], rel=0.01) and losses[0] < 4.8


def test_steps_far_below_a_level_add_up():
    weight = layer().weight
    start, optimizer = weight.double(), frugal_opt.AdamSN([weight], 1e-6, weight_decay=0)
    for _ in range(100):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    assert (start - weight.double()).mean().item() == pytest.approx(1e-4, rel=0.03)


@pytest.mark.parametrize("start", [0.0, 1e-3, 100.0])
def test_a_run_is_rescaled_and_never_clipped(start):
    weight = layer(torch.float32).weight
    weight.data.fill_(start)
    target, optimizer = (
        torch.randn(weight.shape),
        frugal_opt.PartitionedOptimizer([weight], 1, projection="empty", weight_decay=0),
    )
    weight.grad = weight.detach() - target
    optimizer.step()
    assert (weight - target).abs().max() <= target.abs().max() / (48 * 16)


@pytest.mark.parametrize("optimizer_first", [False, True])
@pytest.mark.parametrize("is_saved_plain", [False, True])
def test_a_run_with_every_saving_resumes_bit_for_bit(is_saved_plain, optimizer_first):
    def built():
        frugal_opt.chunk_loss(model := frugal_opt.pack_weights(llama(BF16, tied=True)))
        model.gradient_checkpointing_enable()
        return model, frugal_opt.LeanAdamW(model, 1e-4, update_gap=3, step_in_backward={"micro_batches": 2})

    (model, optimizer), (twin, resumed) = built(), built()
    train(model, optimizer, 2, passes=2)
    weights = {name: each.clone() if is_saved_plain else each for name, each in model.state_dict().items()}
    loads = [(twin, through_a_file(weights)), (resumed, through_a_file(optimizer.state_dict()))]
    for target, saved in loads[:: -1 if optimizer_first else 1]:
        target.load_state_dict(saved)
    assert train(model, optimizer, 3, passes=2) == train(twin, resumed, 3, passes=2)
    assert all(map(torch.equal, values(model), values(twin)))


def test_a_checkpoint_in_other_bits_changes_nothing_and_a_plain_model_takes_it():
    train(model := frugal_opt.pack_weights(llama()), optimizer := frugal_opt.LeanAdamW(model), 1)
    before = values(other := frugal_opt.pack_weights(llama(), bits=16))
    with pytest.raises(ValueError, match="as many bits"):
        frugal_opt.LeanAdamW(other).load_state_dict(optimizer.state_dict())
    assert all(map(torch.equal, before, values(other)))
    (plain := llama()).load_state_dict(model.state_dict())
    (resumed := frugal_opt.LeanAdamW(plain)).load_state_dict(optimizer.state_dict())
    assert train(plain, resumed, 2) == pytest.approx(train(model, optimizer, 2), rel=1e-3)


@pytest.mark.parametrize(("dtype", "rounding"), [(BF16, "auto"), (BF16, "kahan"), (torch.float32, "auto")])
def test_unpacking_keeps_what_was_learnt_and_training_goes_on(dtype, rounding):
    model = llama(dtype, tied=True)
    optimizer = frugal_opt.LeanAdamW(model, 1e-3, rounding=rounding, step_in_backward=True)  # built before the packing
    first = train(frugal_opt.pack_weights(model), optimizer, 1)
    second, learnt = train(model, optimizer, 3), values(model)
    assert (
        frugal_opt.unpack_weights(model, optimizer) is model and model.lm_head.weight is model.model.embed_tokens.weight
    )
    assert {type(param) for param in model.parameters()} == {nn.Parameter} and "save_pretrained" not in vars(model)
    for now, then in zip(values(model), learnt, strict=True):
        torch.testing.assert_close(now, then, rtol=torch.finfo(dtype).eps / 2, atol=0)
    model(input_ids=TOKENS, labels=TOKENS).loss.backward()
    assert all(param.grad is None for param in model.parameters())
    optimizer.step()
    assert train(model, optimizer, 2) < second < first


@pytest.mark.parametrize("tied", [False, True])
def test_it_is_saved_plain_and_loaded_straight(tied, tmp_path):
    train(model := frugal_opt.pack_weights(llama(BF16, tied)), frugal_opt.LeanAdamW(model), 1)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    saved = {name: each for path in tmp_path.glob("*.safetensors") for name, each in load_file(path).items()}
    assert {each.dtype for each in saved.values()} == {BF16} and ("lm_head.weight" in saved) != tied
    index = json.loads((tmp_path / "model.safetensors.index.json").read_bytes())
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in saved.values())
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert all(
        torch.equal(one, other.clone()) for one, other in zip(plain.parameters(), model.parameters(), strict=True)
    )
    loaded = frugal_opt.load_packed(tmp_path)
    assert all(map(torch.equal, values(loaded), values(frugal_opt.pack_weights(plain))))
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied


def test_loading_holds_one_unpacked_matrix_at_a_time(tmp_path, monkeypatch):
    llama(BF16).save_pretrained(tmp_path)
    read, alive, most = transformers.core_model_loading._materialize_copy, set(), []

    def counted(*arguments):
        tensor = read(*arguments)
        if tensor.ndim == 2:
            alive.add(key := len(most))
            most.append(len(alive))
            weakref.finalize(tensor.untyped_storage(), alive.discard, key)
        return tensor

    monkeypatch.setattr(transformers.core_model_loading, "_materialize_copy", counted)
    assert frugal_opt.load_packed(tmp_path, dtype=torch.float16).dtype == torch.float16
    assert len(most) == 16 and max(most) <= 2


def test_it_generates_the_same_under_inference_mode():
    model, options = frugal_opt.pack_weights(llama()), {"max_new_tokens": 4, "do_sample": False}
    with torch.inference_mode():
        inferred = model.generate(TOKENS[:1], **options)
    assert torch.equal(inferred, model.generate(TOKENS[:1], **options)) and inferred.shape == (1, 16)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight[3].zero_(),
        lambda weight: weight.T[70:].fill_(2),
        lambda weight: weight.view(-1)[5::300].fill_(-1),
        lambda weight: weight.__setitem__(torch.tensor([1, 9]), 0.5),
        lambda weight: weight.mul_(torch.arange(131) % 2),
        lambda weight: weight.diagonal().fill_(1),
    ],
)
def test_a_write_through_any_view_arrives(write):
    weight = layer(torch.float32).weight
    write(expected := weight.detach().clone())
    write(weight.data)
    assert (weight - expected).abs().max() <= expected.abs().max() / (96 * 30)
    assert not weight.detach()[expected == 0].any()


def test_copies_casts_and_pickles_are_packed_and_their_own():
    model = layer()
    weight, before = model.weight, values(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).float()]
    assert model.to("cpu").weight is weight
    weight.data.zero_()
    for each in copies:
        assert isinstance(each.weight, nn.Parameter) and type(each.weight) is type(weight) and each.weight.requires_grad
        assert all(map(torch.equal, values(each), before))
    assert copies[2](torch.ones(131)).dtype == torch.float32


def test_frozen_and_small_weights_stay_as_they_are():
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 64), nn.Linear(64, 2))
    assert [type(each.weight) is nn.Parameter for each in frugal_opt.pack_weights(model)] == [True, False, True]


def test_what_it_cannot_serve_is_refused(tmp_path):
    model = layer()
    model(torch.ones(131, dtype=BF16)).sum().backward()
    before, ours = values(model), frugal_opt.LeanAdamW(model)
    with pytest.raises(TypeError, match=r"AdamW cannot train packed weights.*LeanAdamW"):
        torch.optim.AdamW(model.parameters()).step()
    with pytest.raises(RuntimeError, match="unpack_weights"):
        model.weight.data.sub_(model.weight.grad)
    with pytest.raises(RuntimeError, match="unpack_weights"):
        model.weight.data = model.weight.data - 1e-5
    with pytest.raises(ValueError, match="contiguous"):
        save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert all(map(torch.equal, values(model), before))
    with pytest.raises(ValueError, match="packed in 12 bits"):
        frugal_opt.pack_weights(model, 16)
    frugal_opt.unpack_weights(model)
    with pytest.raises(RuntimeError, match="would train nothing"):
        ours.step()
    for other, bits, cause in [
        (model, 8, "12 or 16"),
        (nn.Conv2d(64, 64, 1), 12, "nothing to pack"),
        (model.to("meta"), 12, "load_packed"),
    ]:
        with pytest.raises(ValueError, match=cause):
            frugal_opt.pack_weights(other, bits)


def test_trainer_resumes_bit_for_bit_from_a_checkpoint_that_any_tool_loads(tmp_path):
    def trained(resumed):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        trainer = transformers.Trainer(frugal_opt.pack_weights(llama(BF16, tied=True)), arguments, train_dataset=rows)
        frugal_opt.configure_trainer(trainer, step_in_backward=True)
        trainer.train(resumed)
        return values(trainer.model)

    assert all(map(torch.equal, trained(None), trained(str(tmp_path / "checkpoint-2"))))
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4").dtype == BF16


def go_on(model, optimizer):
    for param in model.parameters():
        param.grad = torch.arange(param.numel()).view(param.shape).remainder(7).sub(3).to(BF16)
    optimizer.step()
    return [param.detach().float() for param in model.parameters()]


def test_a_stored_run_of_version_3_goes_on():
    """Its first matrix is packed, and its second has a correction."""
    stored = torch.load(Path(__file__).parent / "data" / "weight-formats-v3.pt")
    model = nn.Sequential(nn.Linear(67, 32, dtype=BF16), nn.Linear(32, 5, dtype=BF16))
    frugal_opt.pack_weights(model).load_state_dict(stored["model"])
    (optimizer := frugal_opt.AdamSN(model, backend="torch")).load_state_dict(stored["optimizer"])
    torch.testing.assert_close(go_on(model, optimizer), stored["after a step"], rtol=0, atol=0)


@pytest.mark.parametrize("part", ["correction", "scales"])
def test_a_step_follows_each_part_that_has_moved(part):
    weights = [layer().weight for _ in range(2)]
    optimizers = [frugal_opt.AdamSN([weight], 0.01) for weight in weights]
    for _ in range(3):
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        old = weights[0].parts
        weights[0].parts = old._replace(**{part: getattr(old, part).clone()})
    assert torch.equal(*(weight.double() for weight in weights))


def test_safetensors_saves_and_loads_a_tied_model_as_accelerate_has_it_do(tmp_path):
    train(model := frugal_opt.pack_weights(llama(tied=True)), frugal_opt.LeanAdamW(model), 1)
    save_model(model, tmp_path / "model.safetensors")
    load_model(twin := frugal_opt.pack_weights(llama(tied=True)), tmp_path / "model.safetensors")
    torch.testing.assert_close(values(twin), values(model), rtol=0, atol=5e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_what_is_frozen_before_loading_keeps_its_values(tied, tmp_path):
    (plain := llama(BF16, tied)).save_pretrained(tmp_path)
    model = frugal_opt.load_packed(tmp_path, freeze=lambda model: model.model.embed_tokens.requires_grad_(False))
    table = model.model.embed_tokens.weight
    assert (
        type(table) is nn.Parameter and not table.requires_grad and torch.equal(table, plain.model.embed_tokens.weight)
    )
    assert (type(model.lm_head.weight) is nn.Parameter) == tied


def test_a_copy_saves_itself_and_a_deleted_model_is_freed_at_once(tmp_path):
    model = frugal_opt.pack_weights(llama())
    twins, weight = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))], weakref.ref(model.lm_head.weight)
    gc.disable()
    del model
    is_freed = weight() is None
    gc.enable()
    for twin in twins:
        twin.save_pretrained(tmp_path)
    assert is_freed and (tmp_path / "model.safetensors").exists()


def test_a_model_that_is_mostly_left_as_it_is_gets_a_warning():
    with pytest.warns(UserWarning, match="Only 10% of the trained weights"):
        frugal_opt.pack_weights(nn.Sequential(nn.Conv2d(64, 64, 3), nn.Linear(64, 64)))


def layers(dtype=BF16):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64, dtype=dtype) for _ in range(3)))


def take_steps(model, optimizer, steps):
    for _ in range(steps):
        model(torch.ones(64, dtype=BF16)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_refusal_leaves_no_weight_packed():
    model = layers()
    held = model[2](torch.ones(64, dtype=BF16, requires_grad=True))
    with pytest.raises(ValueError, match="in use"):
        frugal_opt.pack_weights(model)
    assert held.requires_grad and all(type(param) is nn.Parameter for param in model.parameters())
    take_steps(model, frugal_opt.LeanAdamW(model), 1)


def test_gradients_ties_and_attributes_outlast_packing_and_unpacking():
    model = layers()
    model[0].alias, model[0].weight.note = model[0].weight, "mine"
    model(torch.ones(64, dtype=BF16)).sum().backward()
    grad = model[0].weight.grad
    frugal_opt.unpack_weights(frugal_opt.pack_weights(model))
    assert model[0].alias is model[0].weight and type(model[0].alias) is nn.Parameter
    assert model[0].weight.grad is grad and model[0].weight.note == "mine"


def test_unpacking_frees_the_codes_at_once():
    model = frugal_opt.pack_weights(layers())
    take_steps(model, optimizer := frugal_opt.LeanAdamW(model), 2)
    codes = weakref.ref(model[0].weight.parts.visible)
    frugal_opt.unpack_weights(model, optimizer)
    gc.collect()
    assert codes() is None


@pytest.mark.parametrize("rounding", ["auto", "kahan"])
def test_badam_goes_on_after_unpacking_and_its_model_thaws_and_packs_again(rounding):
    model = frugal_opt.pack_weights(layers())
    take_steps(model, optimizer := frugal_opt.BAdam(model, update_gap=3, rounding=rounding, freeze_inactive=True), 2)
    take_steps(frugal_opt.unpack_weights(model, optimizer), optimizer, 3)
    frugal_opt.unfreeze(model)
    assert all(param.requires_grad for param in model.parameters())
    assert all(hasattr(each.weight, "parts") for each in frugal_opt.pack_weights(model))


def test_gradients_are_still_freed_within_the_pass_and_hooks_still_run_after_packing_and_unpacking():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(3)))
    model[0].weight.register_hook(lambda _: alive.append(sum(each.weight.grad is not None for each in model)))
    frugal_opt.step_in_backward(optimizer := frugal_opt.LeanAdamW(model))
    for change in (frugal_opt.pack_weights, lambda model: frugal_opt.unpack_weights(model, optimizer)):
        alive = []
        change(model)(torch.ones(2, 512)).sum().backward()
        optimizer.step()
        assert alive == [0]


def test_saving_in_shards_replaces_an_earlier_single_file_and_the_reverse(tmp_path):
    llama().save_pretrained(tmp_path)
    model = frugal_opt.load_packed(tmp_path)
    for size in ("50KB", "1GB"):
        train(model, frugal_opt.LeanAdamW(model, 1e-2), 1)
        model.save_pretrained(tmp_path, max_shard_size=size)
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        assert torch.equal(saved.lm_head.weight, model.lm_head.weight.clone())


@pytest.mark.parametrize("end", ["model.embed_tokens", "lm_head"])
def test_freezing_while_loading_keeps_a_tie_and_reaches_biases(end, tmp_path):
    model = llama(tied=True)
    model.config.attention_bias = True
    (model := type(model)(model.config)).save_pretrained(tmp_path)
    save_file({name: each.clone() for name, each in model.state_dict().items()}, tmp_path / "model.safetensors")
    parts = (end, "model.layers.0")
    model = frugal_opt.load_packed(
        tmp_path, freeze=lambda own: [own.get_submodule(n).requires_grad_(False) for n in parts]
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not any(param.requires_grad for name in parts for param in model.get_submodule(name).parameters())


def test_a_checkpoint_restores_a_packed_weight_that_is_frozen_now():
    model, twin = (frugal_opt.pack_weights(layers()) for _ in range(2))
    take_steps(model, frugal_opt.LeanAdamW(model), 2)
    model[0].requires_grad_(False)
    take_steps(model, optimizer := frugal_opt.LeanAdamW(model), 1)
    frugal_opt.LeanAdamW(twin).load_state_dict(optimizer.state_dict())
    assert all(map(torch.equal, twin[0].weight.parts, model[0].weight.parts))


def test_a_pickle_keeps_a_weights_attributes():
    (model := layer()).weight.note = "mine"
    assert pickle.loads(pickle.dumps(model)).weight.note == "mine"


def test_a_matmul_expands_no_whole_matrix_under_autocast_or_for_a_batch(monkeypatch):
    weight, inputs, kept = layer(torch.float32).weight, torch.randn(2, 3, 131, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, id), torch.autocast("cpu"):
        inputs @ weight.T
    assert [type(each) for each in kept if each.numel() == weight.numel()] == [type(weight)]
    expected = inputs @ weight.T
    monkeypatch.setattr("frugal_opt.packed_weight._on_values", None)
    with torch.inference_mode():
        torch.testing.assert_close(torch.bmm(inputs, weight.T.expand(2, -1, -1)), expected)


def test_trainer_saves_a_packed_module_of_the_users_own(tmp_path):
    class Net(nn.Sequential):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).square().mean()}

    model = frugal_opt.pack_weights(Net(nn.Linear(64, 64)))
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, disable_tqdm=True, report_to=[])
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"inputs": torch.ones(64)}])
    frugal_opt.configure_trainer(trainer)
    trainer.train()
    assert torch.equal(load_file(tmp_path / "checkpoint-1" / "model.safetensors")["0.weight"], model[0].weight.clone())


@pytest.mark.parametrize(("spread", "boost"), [(0.0, 1), (0.5, 5)])
def test_leanmuon_sees_whether_a_packed_matrix_is_trained(spread, boost):
    linear = torch.nn.Linear(128, 96)
    linear.weight.data *= torch.randn(128).mul(spread).exp()
    weight = frugal_opt.pack_weights(torch.nn.Sequential(linear))[0].weight
    optimizer, weight.grad = frugal_opt.LeanMuon([weight]), torch.ones_like(weight)
    optimizer.step()
    assert optimizer.state[weight]["boost"] == boost


def test_save_pretrained_takes_its_arguments_by_position(tmp_path):
    model = frugal_opt.pack_weights(llama())
    for size in ("1GB", "50KB"):
        model.save_pretrained(tmp_path, True, model.state_dict(), False, size, "tuned")
    assert len([*tmp_path.glob("model.tuned-*.safetensors")]) > 1 and not [*tmp_path.glob("*tuned.safetensors")]


@pytest.mark.parametrize("tied", [False, True])
def test_resized_ends_stay_packed(tied):
    model = frugal_opt.pack_weights(llama(tied=tied), bits=16)
    before = model.lm_head.weight.detach().clone()
    assert model.resize_token_embeddings(210, mean_resizing=False) is model.model.embed_tokens
    table, head = model.model.embed_tokens.weight, model.lm_head.weight
    assert [(each.bits, len(each.parts.visible)) for each in (table, head)] == [(8, 210)] * 2
    assert (table is head) == tied
    torch.testing.assert_close(head[:200].clone(), before, rtol=0, atol=1e-5)
    assert train(model, optimizer := frugal_opt.LeanAdamW(model), 1) > train(model, optimizer, 2)
    assert "resize_token_embeddings" not in vars(frugal_opt.unpack_weights(model))


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_refusal_leaves_a_pending_backward_pass_as_it_was(in_backward):
    def stepped(is_refused):
        optimizer = frugal_opt.LeanAdamW(model := layers(), step_in_backward=in_backward and {"micro_batches": 2})
        for _ in range(2):
            loss = model(torch.ones(64, dtype=BF16)).sum()
            if is_refused:
                with pytest.raises(ValueError, match="in use"):
                    frugal_opt.pack_weights(model)
            loss.backward()
        optimizer.step()
        return values(model)

    assert all(map(torch.equal, stepped(True), stepped(False)))


def test_a_loss_that_has_had_its_backward_pass_does_not_hinder_packing():
    (loss := (model := layers())(torch.ones(64, dtype=BF16)).sum()).backward()
    assert hasattr(frugal_opt.pack_weights(model)[2].weight, "parts") and loss.grad_fn


def test_other_optimizers_are_watched_only_while_a_packed_weight_lives(monkeypatch):
    monkeypatch.setattr("frugal_opt.packed_weight._watches", weakref.WeakSet())  # other tests' weights may live on
    before, twin = {*_global_optimizer_pre_hooks}, copy.deepcopy(layer())
    assert len(_global_optimizer_pre_hooks.keys() - before) == 1
    frugal_opt.unpack_weights(twin)
    assert not _global_optimizer_pre_hooks.keys() - before
    with pytest.raises(TypeError, match="SGD cannot train"):
        torch.optim.SGD(frugal_opt.pack_weights(twin).parameters()).step()
