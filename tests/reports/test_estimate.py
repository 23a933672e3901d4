"""The estimate against what is really allocated."""

import json

import pytest
import torch
from core.support import new_model, train

import frugal_opt
from frugal_opt import backends
from frugal_opt.backends.job import Signature
from frugal_opt.interop.model_shapes import PRESETS, PUBLISHED
from frugal_opt.optimizer import roster_of
from frugal_opt.reports.estimate import scratch
from frugal_opt.reports.estimate.costs import costs_of, optimizer_names
from frugal_opt.reports.estimate.estimator import Estimator, load_skeleton
from frugal_opt.reports.estimate.llama import Llama, from_fields
from frugal_opt.reports.estimate.peers import FUSED_ADAMW, LORA, LORA_RANK
from frugal_opt.reports.estimate.traced import Traced
from frugal_opt.reports.estimate.workload import Workload


def build(name, model, **options):
    if name in ("AdamW", FUSED_ADAMW, LORA):
        return torch.optim.AdamW(model.parameters(), fused=name != "AdamW" or None)
    return getattr(frugal_opt, name)(model.parameters(), **options)


def profile(name, model, workload):
    """Of a first step and a refresh."""
    if workload.activation_checkpointing:
        model.gradient_checkpointing_enable()
    if workload.chunked_loss:
        frugal_opt.chunk_loss(model)
    if name == LORA:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    optimizer = build(name, model, state_dtype=workload.state_dtype)
    if workload.step_in_backward:
        frugal_opt.step_in_backward(optimizer, micro_batches=workload.grad_accumulation)
    tokens = torch.randint(64, (workload.batch_size, workload.seq_len))
    with frugal_opt.profile(model, optimizer, force_refresh=True, quiet=True) as measured:
        for _ in range(2):
            for _ in range(workload.grad_accumulation):
                with torch.autocast("cpu", enabled=workload.dtype == "mixed"):
                    loss = model(tokens, labels=tokens).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    return measured


def allocated_state(name, model, **options):
    """The most that the optimizer holds, over all turns if it takes turns."""
    takes_turns = name in ("Frugal", "BAdam")
    optimizer = build(name, model, **options, **({"update_gap": 1} if takes_turns else {}))
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    sizes = []
    for _ in range(21 if takes_turns else 1):
        optimizer.step()
        sizes.append(frugal_opt.state_bytes(optimizer))
    return max(sizes)


@pytest.mark.parametrize("name", optimizer_names())
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "fields"),
    [
        ("float32", None, {}),
        ("bfloat16", None, {"tie_word_embeddings": True, "num_key_value_heads": 2, "attention_bias": True}),
        ("bfloat16", "float32", {"num_hidden_layers": 1}),
        ("float32", "8bit", {"num_hidden_layers": 1}),
    ],
)
def test_estimated_state_is_the_allocated_state(name, dtype, state_dtype, fields, tiny_fields, make_llama):
    if state_dtype == "8bit":
        pytest.importorskip("bitsandbytes")
    report = Estimator(from_fields(tiny_fields | fields)).estimate(name, Workload(dtype, state_dtype))
    model = make_llama(getattr(torch, dtype), **fields)
    assert report.largest.state == allocated_state(name, model, state_dtype=state_dtype)
    assert report.largest.weights == report.largest.gradients == sum(param.nbytes for param in model.parameters())


def test_every_class_is_estimated():
    assert {"AdamW", "LeanAdamW", "BAdam", "GaLoreAdamW", "PartitionedOptimizer"} < set(optimizer_names())
    assert len(optimizer_names()) == 14


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tie_word_embeddings": True},
        {"num_key_value_heads": 1, "head_dim": 24, "attention_bias": True, "mlp_bias": True},
    ],
)
def test_the_llama_skeleton_is_transformers_llama(fields, tiny_fields, make_llama):
    def described(model):
        return [(row.name, row.shape, row.role) for row in frugal_opt.describe(frugal_opt.LeanAdamW(model)).parameters]

    assert described(from_fields(tiny_fields | fields).module(Workload())) == described(make_llama(**fields))


def test_sharded_state_is_what_the_first_rank_allocates(three_shards, tiny_fields, make_llama):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(make_llama(num_hidden_layers=1), mesh=three_shards)
    estimator = Estimator(from_fields(tiny_fields | {"num_hidden_layers": 1}))
    for name in ("AdamW", "AdamSN", "AdamSNSM", "GaLore", "LeanAdamW", "BAdam", "Frugal"):
        report = estimator.estimate(name, Workload(shards=3))
        # The fake group exchanges nothing, which an SVD needs. A random basis takes the same space.
        options = {"projection": "random"} if name in ("AdamSNSM", "GaLore") else {}
        assert report.largest.state == allocated_state(name, model, **options), name
        assert report.largest.weights == sum(param.to_local().nbytes for param in model.parameters())


@pytest.mark.parametrize(
    ("name", "settings", "fields"),
    [
        ("AdamW", {}, {}),
        ("AdamW", {"batch_size": 8, "seq_len": 64}, {"num_key_value_heads": 2}),
        ("AdamW", {"batch_size": 8, "seq_len": 64, "dtype": "mixed"}, {}),
        ("AdamW", {"batch_size": 8, "seq_len": 64, "activation_checkpointing": True}, {"vocab_size": 64}),
        ("GaLore", {"dtype": "bfloat16"}, {}),
        ("AdamSNSM", {}, {}),
        ("AdamSN", {"state_dtype": "8bit"}, {}),
        ("LeanAdamW", {}, {}),
        ("LeanAdamW", {"dtype": "bfloat16", "step_in_backward": True}, {}),
        ("LeanAdamW", {"step_in_backward": True}, {"tie_word_embeddings": True}),
        ("LeanAdamW", {"batch_size": 2, "seq_len": 64, "grad_accumulation": 2}, {}),
        ("LeanAdamW", {"step_in_backward": True, "grad_accumulation": 3}, {}),
        ("LeanMuon", {"dtype": "bfloat16", "step_in_backward": True}, {"vocab_size": 64}),
        (FUSED_ADAMW, {}, {}),
        (LORA, {"batch_size": 8, "seq_len": 64}, {"vocab_size": 64}),
        (LORA, {"batch_size": 8, "seq_len": 64, "dtype": "bfloat16"}, {"vocab_size": 64}),
        (LORA, {"batch_size": 8, "seq_len": 64, "dtype": "mixed"}, {"vocab_size": 64}),
    ],
    ids=str,
)
def test_the_peak_is_within_a_tenth_of_the_allocators(name, settings, fields, tiny_fields, make_llama):
    if "state_dtype" in settings:
        pytest.importorskip("bitsandbytes")
    fields = {"hidden_size": 128, "intermediate_size": 344, "vocab_size": 2000} | fields
    workload = Workload(device="cpu", seq_len=8)._replace(**settings)
    measured = profile(name, make_llama(workload.weight_dtype, **fields), workload)
    estimate = Estimator(from_fields(tiny_fields | fields)).estimate(name, workload)
    assert estimate.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.1)
    assert estimate.setup[1:] == measured.setup[1:] or name == LORA


LEANEST = {"step_in_backward": True, "activation_checkpointing": True, "chunked_loss": True}


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"seq_len": 260}, {"vocab_size": 128_256, "hidden_size": 32, "num_hidden_layers": 1}),
        ({"seq_len": 8}, {"vocab_size": 20_000, "hidden_size": 128}),
        ({"seq_len": 8}, {"vocab_size": 20_000, "hidden_size": 128, "tie_word_embeddings": True}),
        ({"batch_size": 16, "seq_len": 64, "grad_accumulation": 2}, {}),
        ({"seq_len": 64, "dtype": "mixed", "step_in_backward": False}, {"vocab_size": 20_000}),
    ],
    ids=["a piece of logits", "the head's gradient", "tied gradients", "a layer", "autocast"],
)
def test_the_chunked_peak_is_within_a_twentieth_whatever_sets_it(settings, fields, tiny_fields, make_llama):
    workload = Workload(device="cpu", **LEANEST | settings)
    measured = profile("LeanAdamW", make_llama(workload.weight_dtype, **fields), workload)
    estimate = Estimator(from_fields(tiny_fields | fields)).estimate("LeanAdamW", workload)
    assert estimate.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSN", "Frugal", "GaLore"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpus_scratch_covers_what_the_triton_kernels_ask_for(name, dtype):
    pytest.importorskip("triton", minversion=backends.OLDEST_TRITON)
    backend = backends.load("triton")
    assert scratch.TRITON_WAVE == backend.SCRATCH_BYTES
    model = Llama(**PUBLISHED["llama-3-8b"] | {"num_hidden_layers": 1}).module(Workload()).to(dtype)
    optimizer = build(name, model)
    for record in roster_of(optimizer, "test").records:
        plan, param = record.plan, record.param
        assert backend.unsupported(Signature(plan.rule, param.device, dtype, dtype, plan.working_dtypes)) is None
        state_dtypes = tuple(dict(plan.working_dtypes).get(each) for each in backend.STATE_NAMES)
        layout = (plan.view, (0, 0, 0), param.shape, param.stride(), param.stride(), dtype, dtype, state_dtypes)
        asked = backend.choose_kernels("step", "default", False, plan.rule, *layout, True, True).scratch_bytes
        assert asked <= scratch.of_triton_job(plan, dtype) <= asked + 12 * max(param.shape)


@pytest.mark.parametrize(
    ("name", "options", "shapes"),
    [
        ("AdamSN", {"column_guard": True, "subset": "row"}, [(32, 8000)] * 4),
        ("LeanAdamW", {}, [(32, 8000)] * 4),
        ("LeanAdamW", {}, [(1024, 1376)]),
        ("LeanMuon", {}, [(256, 896)]),
        ("LeanMuon", {"state_bits": 32}, [(384, 384)] * 3),
        ("LeanMuon", {}, [(768, 768)]),
        ("GaLore", {"tucker": True, "projection": "power"}, [(192, 128, 3, 3)]),
        ("GaLore", {"projection": "srht"}, [(1024, 768)]),
    ],
    ids=[
        *("columns", "a long basis", "scaled pieces", "orthogonalised", "the products alone", "products in strips"),
        *("every mode", "a Hadamard basis"),
    ],
)
def test_the_scratch_of_single_matrices(name, options, shapes):
    model = torch.nn.ParameterList(torch.randn(shape) for shape in shapes)
    options = options | {"role": "matrix"}
    optimizer = build(name, model, **options)
    for param in model:
        param.grad = torch.randn_like(param)
    with frugal_opt.profile(model, optimizer, force_refresh=name in ("LeanAdamW", "GaLore"), quiet=True) as measured:
        optimizer.step()
        optimizer.step()
    costs = costs_of(name, model, Workload(device="cpu"), **options)
    assert 0.9 < max(costs.step_scratch, costs.refresh_scratch) / measured.largest.scratch < 1.5


@pytest.mark.parametrize("options", [{"always_train": "head"}, {"update_ratio": 0.3, "exclude": "embedding"}], ids=str)
def test_badams_state_is_that_of_its_fullest_turn(options):
    model = new_model()
    optimizer = build("BAdam", model, update_gap=1, **options)
    held = [frugal_opt.state_bytes(train(optimizer, 1)) for _ in range(3)]
    assert costs_of("BAdam", model, Workload(device="cpu"), **options).state == max(held)


def test_a_7b_model_fits_in_17_gb():
    report = Estimator(Llama(**PRESETS["llama-7b"])).estimate("LeanAdamW", Workload("bfloat16", step_in_backward=True))
    assert report.parameters == 6_738_415_616
    assert report.largest._replace(activations=0).total < 17e9


def config_file(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields))
    return str(folder)


@pytest.mark.parametrize("dtype", ["bfloat16", "mixed"])
def test_tracing_a_llama_gives_the_formula(dtype, tiny_fields, tmp_path):
    traced = Traced(config_file(tmp_path, **tiny_fields))
    formula = Llama(**tiny_fields).token_bytes(Workload(dtype))
    assert tuple(traced.token_bytes(Workload(dtype))) == pytest.approx(tuple(formula), rel=0.04)
    assert not traced.notes


def test_another_architecture_is_built_by_transformers(tmp_path):
    import transformers

    sizes = {"n_embd": 64, "n_head": 2, "n_layer": 2, "vocab_size": 300, "attn_pdrop": 0.0, "use_cache": False}
    estimator = Estimator(load_skeleton(config_file(tmp_path, model_type="gpt2", **sizes)))
    report = estimator.estimate("LeanAdamW", Workload(batch_size=4, seq_len=64, device="cpu"))

    model, tokens = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), torch.randint(300, (4, 64))
    optimizer = frugal_opt.LeanAdamW(model)
    with frugal_opt.profile(model, optimizer, quiet=True) as measured:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    assert (report.parameters, report.largest.state) == (model.num_parameters(), frugal_opt.state_bytes(optimizer))
    assert report.largest.activations == pytest.approx(measured.largest.activations, rel=0.1)


def test_a_model_that_cannot_be_traced_says_so(tiny_fields, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "frugal_opt.reports.estimate.traced._kept_bytes", lambda *_: torch.ones(1, device="meta").item()
    )
    report = Estimator(Traced(config_file(tmp_path, **tiny_fields))).estimate("AdamW", Workload())
    assert report.largest.activations > 0
    assert "those of a LLaMA of its size" in report.notes[0]
