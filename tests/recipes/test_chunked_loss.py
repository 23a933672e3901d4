"""The chunked loss against each model's own."""

import copy

import pytest
import torch
import transformers
from recipe_helpers import LEAN, metrics

import frugal_opt
from frugal_opt.interop import chunked_loss
from frugal_opt.interop.chunked_loss import IGNORED, chunk_loss
from pretrain_llama import pretrain

SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 301, "head_dim": 16}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
SHAPE |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
MODELS = {
    "plain": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "capped": ("gemma2", {"final_logit_softcapping": 3.0}),
    "multiplied": ("cohere", {"logit_scale": 0.3}),
    "divided": ("granite", {"logits_scaling": 6.0}),
    "biased": ("phi", {}),
    "routed": ("mixtral", {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}),
}


@pytest.fixture(autouse=True)
def _several_uneven_pieces(monkeypatch):
    monkeypatch.setattr(chunked_loss, "TOKENS_IN_A_PIECE", 7)
    monkeypatch.setattr(chunked_loss, "ENTRIES_IN_A_PIECE", 64)


def build(kind, changes, dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    return model


def batch():
    ids = torch.randint(1, 301, (3, 20), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 3 == 0, IGNORED), "use_cache": False}


def chunked(model):
    model = copy.deepcopy(model)
    chunk_loss(model)
    return model


def loss_and_gradients(model, autocast=None, factor=0.7, **inputs):
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        loss = model(**batch() | inputs).loss
    return loss, torch.autograd.grad(loss * factor, [param for param in model.parameters() if param.requires_grad])


@pytest.mark.parametrize("count", [None, torch.tensor(100)])
@pytest.mark.parametrize("name", MODELS)
def test_the_loss_and_every_gradient_are_the_models_own(name, count):
    model = build(*MODELS[name])
    ours, theirs = (loss_and_gradients(each, num_items_in_batch=count) for each in (chunked(model), model))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["plain", "tied", "capped", "divided", "biased"])
@pytest.mark.parametrize(
    ("dtype", "autocast", "factor"),
    [(torch.bfloat16, None, 0.7), (torch.float32, torch.bfloat16, 0.7), (torch.float32, torch.float16, 1024.0)],
)
def test_in_16_bits_it_is_as_exact_as_the_ordinary_loss(name, dtype, autocast, factor):
    model = build(*MODELS[name], dtype)
    _, exact = loss_and_gradients(copy.deepcopy(model).float(), factor=factor)
    (loss, ours), (expected, theirs) = (loss_and_gradients(each, autocast, factor) for each in (chunked(model), model))
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(expected.item(), rel=1e-4)
    for our, their, true in zip(ours, theirs, exact, strict=True):
        assert our.dtype == dtype and (our - true).norm() <= 1.5 * (their - true).norm()


@pytest.mark.parametrize("trained", ["lm_head.weight", "lm_head.bias", "model.layers"])
def test_any_part_may_be_frozen(trained):
    model = build(*MODELS["biased"])
    for name, param in model.named_parameters():
        param.requires_grad_(name.startswith(trained))
    torch.testing.assert_close(loss_and_gradients(chunked(model)), loss_and_gradients(model))


def test_a_micro_batch_with_no_target_adds_nothing():
    nothing = {"labels": torch.full((3, 20), IGNORED), "num_items_in_batch": 5}
    loss, gradients = loss_and_gradients(chunked(build(*MODELS["plain"])), **nothing)
    assert loss == 0 and not any(gradient.any() for gradient in gradients)


def test_a_call_without_labels_still_gives_logits():
    model, ids = build(*MODELS["capped"]), batch()["input_ids"]
    ours = chunked(model)
    assert ours(**batch()).logits.numel() == 0
    assert torch.equal(ours(ids).logits, model(ids).logits)


def test_the_heads_gradient_comes_after_the_activations_are_gone():
    model, order = chunked(build(*MODELS["plain"])), []
    for name, param in model.named_parameters():
        param.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    model(**batch()).loss.backward()
    assert order[-2:] == ["model.embed_tokens.weight", "lm_head.weight"]


@pytest.mark.parametrize("name", ["plain", "tied"])
def test_stepping_in_backward_moves_the_weights_as_with_the_ordinary_loss(name):
    model = build(*MODELS[name])
    pair = (chunked(model), model)
    for each in pair:
        optimizer = frugal_opt.AdamSN(each.parameters(), lr=0.01)
        frugal_opt.step_in_backward(optimizer, 1.0)
        for _ in range(3):
            each(**batch()).loss.backward()
            optimizer.step()
    torch.testing.assert_close(*(each.state_dict() for each in pair), atol=1e-4, rtol=0)


def test_a_cap_under_another_name_is_refused_though_the_logits_are_too_small_to_show_it():
    model = build("recurrent_gemma", {"initializer_range": 0.001, "lru_width": 32, "block_types": ["attention"]})
    with pytest.raises(ValueError, match=r"RecurrentGemmaForCausalLM.*changes its logits"):
        chunk_loss(model)


def test_a_model_that_computes_its_loss_itself_is_refused():
    model = build("bart", {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32})
    with pytest.raises(ValueError, match=r"BartForCausalLM cannot be computed in pieces"):
        chunk_loss(model)


def test_a_loss_function_of_the_users_is_refused_and_kept():
    def smoothed(logits, labels, **_):
        return torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.001)

    before, after = build(*MODELS["plain"]), chunked(build(*MODELS["plain"]))
    before.loss_function = after.loss_function = smoothed
    for refused in (lambda: chunk_loss(before), lambda: after(**batch())):
        with pytest.raises(ValueError, match="loss_function of its own"):
            refused()
    assert before.loss_function is after.loss_function is smoothed


@pytest.mark.parametrize("on_head", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_a_head_that_peft_wraps_later_is_refused_and_not_left_untrained(on_head):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(chunked(build(*MODELS["plain"])), peft.LoraConfig(r=2, **on_head))
    with pytest.raises(ValueError, match=r"not a plain linear layer.*Do without chunk_loss"):
        adapted(**batch())


def test_the_head_keeps_the_hook_of_a_device_map():
    hooks, model = pytest.importorskip("accelerate.hooks"), build(*MODELS["plain"])
    hooked = hooks.add_hook_to_module(model.lm_head, hooks.AlignDevicesHook("cpu")).forward
    chunk_loss(model)
    model(**batch())
    assert model.lm_head.forward is hooked


def test_another_kind_of_model_is_refused():
    with pytest.raises(ValueError, match="no causal language model"):
        chunk_loss(torch.nn.Linear(4, 4))


def test_the_trial_leaves_training_as_it_was_and_a_copy_has_its_own_weights():
    model = build("llama", {"attention_dropout": 0.5}).train()
    random_state = torch.get_rng_state()
    chunk_loss(model)
    chunk_loss(model)
    assert torch.equal(torch.get_rng_state(), random_state) and all(part.training for part in model.modules())
    twin = copy.deepcopy(model)
    output = twin(**batch())
    output.loss.backward()
    assert output.logits.numel() == 0
    assert twin.lm_head.weight.grad is not None and model.lm_head.weight.grad is None


@pytest.mark.usefixtures("no_plots")
def test_pretraining_follows_the_ordinary_run(micro, unbroken, tmp_path):
    pretrain(tmp_path, **micro | {"optimizer": LEAN}, chunked_loss=True)
    for ours, theirs in zip(metrics(tmp_path), metrics(unbroken(LEAN)), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)
