"""The chunked loss against each model's own."""

import contextlib
import copy
import pickle
import warnings

import pytest
import torch
import transformers
from recipe_helpers import LEAN, metrics

import frugal_opt
from frugal_opt.interop import loss_pieces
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
    "capped under another name": ("recurrent_gemma", {"lru_width": 32, "block_types": ["attention"]}),
    "with its own loss": ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}),
    "routed": ("mixtral", {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}),
}


@pytest.fixture(autouse=True)
def _several_uneven_pieces(monkeypatch):
    monkeypatch.setattr(loss_pieces, "TOKENS_IN_A_PIECE", 7)
    monkeypatch.setattr(loss_pieces, "ENTRIES_IN_A_PIECE", 64)
    warnings.filterwarnings("error", "chunk_loss takes the ordinary loss")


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
    trained = [param for param in model.parameters() if param.requires_grad]
    return loss, torch.autograd.grad(loss * factor, trained, allow_unused=True)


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


@pytest.mark.parametrize(
    "keywords",
    [
        {"ignore_index": 3, "labels": batch()["input_ids"] % 5},
        {"shift_labels": batch()["labels"].flip(1)},
        {"logits_to_keep": 5, "labels": batch()["labels"][:, -5:]},
        {"num_items_in_batch": 7},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_each_keyword_of_the_loss(keywords):
    model = build(*MODELS["plain"])
    torch.testing.assert_close(loss_and_gradients(chunked(model), **keywords), loss_and_gradients(model, **keywords))


def next_token_loss(logits, labels, **options):
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def written_through_a_view(logits, labels):
    doubled = logits * 2
    logits.view(-1, 301)[:, :100] = 0
    return next_token_loss(logits, labels) + next_token_loss(doubled, labels)


def watched_without_gradient(logits, labels):
    with torch.no_grad():
        logits.float().max()
    return next_token_loss(logits, labels)


def with_loss(function):
    return lambda model: setattr(model, "loss_function", lambda logits, labels, **_: function(logits, labels))


def with_head_forward(model):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda hidden: forward(hidden).sin()


IN_PIECES = {
    "a temperature": with_loss(lambda logits, labels: next_token_loss(5 * logits / 0.7, labels, reduction="sum") / 40),
    "a hook before the head": lambda model: model.lm_head.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "another head": lambda model: model.set_output_embeddings(copy.deepcopy(model.lm_head)),
}
WHOLE = {
    "smoothing": with_loss(lambda logits, labels: next_token_loss(logits, labels, label_smoothing=0.1)),
    "weights": with_loss(lambda logits, labels: next_token_loss(logits, labels, weight=torch.arange(301.0))),
    "a z-loss": with_loss(lambda logits, labels: next_token_loss(logits, labels) + logits.logsumexp(2).mean()),
    "two caps": with_loss(lambda logits, labels: next_token_loss(logits.tanh().tanh(), labels)),
    "fewer entries": with_loss(lambda logits, labels: next_token_loss(logits[..., :200], labels % 200)),
    "a write": with_loss(written_through_a_view),
    "a metric": with_loss(watched_without_gradient),
    "a hook": lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: logits * 5),
    "a backward hook": lambda model: model.lm_head.register_full_backward_hook(lambda _, slopes, __: (slopes[0] * 2,)),
    "a wrapper": with_head_forward,
}


@pytest.mark.parametrize("is_earlier", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("name", IN_PIECES | WHOLE)
def test_a_changed_model_keeps_its_own_loss(name, is_earlier):
    change, model, ours = (IN_PIECES | WHOLE)[name], build(*MODELS["plain"]), build(*MODELS["plain"])
    change(model)
    for action in (change, chunk_loss) if is_earlier else (chunk_loss, change):
        action(ours)
    with pytest.warns(UserWarning, match="takes the ordinary loss") if name in WHOLE else contextlib.nullcontext():
        torch.testing.assert_close(loss_and_gradients(ours), loss_and_gradients(model))


def test_a_gradient_that_would_be_lost_is_refused():
    class Summed(torch.autograd.Function):
        forward = staticmethod(lambda _, logits: logits.sum())
        backward = staticmethod(lambda _, slope: slope.expand(3, 20, 301))

    model = chunked(build(*MODELS["plain"]))
    with_loss(lambda logits, labels: next_token_loss(logits, labels) + Summed.apply(logits))(model)
    with pytest.raises(ValueError, match="custom autograd Function"), pytest.warns(UserWarning, match="through sum"):
        model(**batch()).loss.backward()


@pytest.mark.parametrize("on_head", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_a_head_that_peft_wraps_later_is_trained(on_head):
    peft = pytest.importorskip("peft")
    warnings.filterwarnings("ignore", "chunk_loss takes")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **on_head))

    ours, theirs = adapted(chunked(build(*MODELS["plain"]))), adapted(build(*MODELS["plain"]))
    torch.testing.assert_close(loss_and_gradients(ours), loss_and_gradients(theirs))
    with pytest.raises(ValueError, match="not a plain linear layer"):
        chunk_loss(theirs)


def test_the_logits_are_there_in_evaluation_or_on_request():
    model = build(*MODELS["capped"])
    ours, expected = chunked(model), model(**batch())
    torch.testing.assert_close(ours(**batch(), skip_logits=False), expected)
    with torch.no_grad():
        torch.testing.assert_close(ours(**batch(), return_dict=False), expected.to_tuple())
        assert ours(**batch(), skip_logits=True).logits.numel() == 0


def test_a_term_from_the_empty_logits_is_refused():
    logits = chunked(build(*MODELS["plain"]))(**batch()).logits.float().detach()
    for term in (lambda: logits.logsumexp(-1).square().sum(), lambda: next_token_loss(logits, batch()["labels"])):
        with pytest.raises(ValueError, match="skip_logits=False"):
            term()


@pytest.mark.parametrize("is_earlier", [True, False], ids=["before", "after"])
def test_with_a_device_map_that_offloads_the_head(is_earlier, tmp_path):
    accelerate, model, ours = pytest.importorskip("accelerate"), build(*MODELS["plain"]), build(*MODELS["plain"])

    def dispatch(model):
        accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "disk"}, offload_dir=tmp_path)

    for action in (dispatch, chunk_loss) if is_earlier else (chunk_loss, dispatch):
        action(ours)
    hooked, output = ours.lm_head.forward, ours(**batch())
    assert output.logits.numel() == 0 and ours.lm_head.forward is hooked
    torch.testing.assert_close(output.loss, model(**batch()).loss)


def test_a_replica_of_data_parallel_runs_on_its_own_weights(monkeypatch):
    def broadcast(tensors, *_, **__):
        return [[tensor * 2 for tensor in tensors]]

    monkeypatch.setitem(torch.nn.parallel.replicate.__globals__, "_broadcast_coalesced_reshape", broadcast)
    model = build(*MODELS["plain"])
    found = []
    for each in (chunked(model), model):
        (replica,) = torch.nn.parallel.replicate(each, [0])
        output = replica(**batch())
        found.append((output.loss, torch.autograd.grad(output.loss, [*each.parameters()])))
        assert bool(output.logits.numel()) == (each is model)
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_compiled_model():
    model = build(*MODELS["capped"])
    compiled = torch.compile(chunked(model), backend="aot_eager")
    torch.testing.assert_close(loss_and_gradients(compiled), loss_and_gradients(model))


def test_another_kind_of_model_is_refused():
    with pytest.raises(ValueError, match="no causal language model"):
        chunk_loss(torch.nn.Linear(4, 4))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_still_chunks_with_its_own_weights(copied):
    model = chunked(build(*MODELS["plain"]))
    chunk_loss(model)
    twin = copied(model)
    output = twin(**batch())
    output.loss.backward()
    assert output.logits.numel() == 0
    assert twin.lm_head.weight.grad is not None and model.lm_head.weight.grad is None


def test_it_is_saved_as_the_model_that_it_was(tmp_path):
    model = build(*MODELS["routed"])
    for name, each in {"ours": chunked(model), "theirs": model}.items():
        each.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "theirs" / file).read_bytes()


@pytest.mark.usefixtures("no_plots")
def test_pretraining_follows_the_ordinary_run(micro, unbroken, tmp_path):
    pretrain(tmp_path, **micro | {"optimizer": LEAN}, chunked_loss=True)
    for ours, theirs in zip(metrics(tmp_path), metrics(unbroken(LEAN)), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_gradient_of_the_gradient_is_refused():
    model, tokens = build("llama", {}).train(), torch.arange(1, 13).view(2, 6)
    chunk_loss(model)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(model(tokens, labels=tokens).loss, model.model.norm.weight, create_graph=True)


@pytest.mark.parametrize("is_backward_inside", [False, True])
def test_a_head_that_is_kept_out_of_autocast_stays_in_float32(is_backward_inside):
    def loss_and_heads_gradient(model):
        model.lm_head.forward = torch.autocast("cpu", enabled=False)(model.lm_head.forward)
        with torch.autocast("cpu"):
            loss = model(**batch()).loss
        with torch.autocast("cpu", enabled=is_backward_inside and model is not plain):
            return loss, torch.autograd.grad(loss, model.lm_head.weight)

    plain = build(*MODELS["plain"])
    torch.testing.assert_close(loss_and_heads_gradient(chunked(plain)), loss_and_heads_gradient(plain))
