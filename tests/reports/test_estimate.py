"""The estimate against what is really allocated."""

import pytest
import torch
from core.support import new_model, train

import frugal_opt
from frugal_opt import backends
from frugal_opt.backends.job import Signature
from frugal_opt.optimizer import param_table_of
from frugal_opt.presets import CLASSES
from frugal_opt.reports.estimate import costs as scratch
from frugal_opt.reports.estimate import estimate_peak
from frugal_opt.reports.estimate.costs import FUSED_ADAMW, LORA, LORA_RANK, QLORA, costs_of
from frugal_opt.reports.estimate.estimator import Estimator
from frugal_opt.reports.estimate.models import builder_of
from frugal_opt.reports.estimate.workload import Workload
from frugal_opt.reports.render.advice import advice
from frugal_opt.reports.report import PASSES, Moment, Step, Usage
from tests.reports.families import FAMILIES


def build(name, model, **options):
    if name in ("AdamW", FUSED_ADAMW, LORA, QLORA):
        return torch.optim.AdamW(model.parameters(), fused=name != "AdamW" or None)
    return getattr(frugal_opt, name)(model.parameters(), **options)


def profile(name, model, workload):
    """Of a first step and a refresh."""
    if workload.activation_checkpointing:
        model.gradient_checkpointing_enable()
    if workload.chunked_loss:
        frugal_opt.chunk_loss(model)
    if name in (LORA, QLORA):
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    optimizer = build(name, model, state_dtype=workload.state_dtype, lr=workload.lr)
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


@pytest.mark.parametrize("name", ["AdamW", *CLASSES])
@pytest.mark.parametrize(
    ("dtype", "state_dtype", "fields"),
    [
        ("float32", None, {}),
        ("bfloat16", None, {"tie_word_embeddings": True, "num_key_value_heads": 2, "attention_bias": True}),
        ("bfloat16", "float32", {"num_hidden_layers": 1}),
        ("float32", "8bit", {"num_hidden_layers": 1}),
    ],
)
def test_estimated_state_is_the_allocated_state(name, dtype, state_dtype, fields, estimator_of, make_llama):
    if state_dtype == "8bit":
        pytest.importorskip("bitsandbytes")
    report = estimator_of(**fields).estimate(name, Workload(dtype, state_dtype))
    model = make_llama(getattr(torch, dtype), **fields)
    assert report.largest.state == allocated_state(name, model, state_dtype=state_dtype, lr=Workload().lr)
    assert report.largest.weights == report.largest.gradients == sum(param.nbytes for param in model.parameters())


def test_sharded_state_is_what_the_first_rank_allocates(three_shards, estimator_of, make_llama):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(make_llama(num_hidden_layers=1), mesh=three_shards)
    estimator = estimator_of(num_hidden_layers=1)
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
        ("LeanAdamW", {"dtype": "bfloat16", "step_in_backward": True, "lr": 1e-3}, {}),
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
def test_the_peak_is_within_a_tenth_of_the_allocators(name, settings, fields, estimator_of, make_llama):
    if "state_dtype" in settings:
        pytest.importorskip("bitsandbytes")
    fields = {"hidden_size": 128, "intermediate_size": 344, "vocab_size": 2000} | fields
    workload = Workload(device="cpu", seq_len=8)._replace(**settings)
    measured = profile(name, make_llama(workload.weight_dtype, **fields), workload)
    estimate = estimator_of(**fields).estimate(name, workload)
    assert estimate.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.1)
    assert estimate.setup[1:] == measured.setup[1:] or name == LORA


LEANEST = {"step_in_backward": True, "activation_checkpointing": True, "chunked_loss": True}


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"seq_len": 260}, {"vocab_size": 128_256, "hidden_size": 32, "num_hidden_layers": 1}),
        ({"seq_len": 8}, {"vocab_size": 20_000, "hidden_size": 128}),
        ({"seq_len": 8}, {"vocab_size": 20_000, "hidden_size": 128, "tie_word_embeddings": True}),
        ({"batch_size": 16, "seq_len": 64}, {}),
        ({"seq_len": 64, "dtype": "mixed", "step_in_backward": False}, {"vocab_size": 20_000}),
        ({"seq_len": 8, "dtype": "mixed"}, {"hidden_size": 128, "num_hidden_layers": 8}),
    ],
    ids=["a piece of logits", "the head's gradient", "tied gradients", "a layer", "autocast", "its copies"],
)
def test_the_chunked_peak_is_within_a_twentieth_whatever_sets_it(settings, fields, estimator_of, make_llama):
    workload = Workload(device="cpu", **LEANEST | settings)
    measured = profile("LeanAdamW", make_llama(workload.weight_dtype, **fields), workload)
    estimate = estimator_of(**fields).estimate("LeanAdamW", workload)
    assert estimate.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)


QUICK = ("qwen3_moe", "gpt_oss", "deepseek_v3", "gemma3")
SAVINGS = ({}, LEANEST, {"dtype": "bfloat16"}, {"dtype": "bfloat16", **LEANEST})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param(family, settings, marks=() if family in QUICK and not settings else pytest.mark.slow)
        for family in FAMILIES
        for settings in SAVINGS
    ],
    ids=str,
)
def test_a_familys_estimate_is_within_a_twentieth(family, settings, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    (config := transformers.AutoConfig.for_model(family, **FAMILIES[family])).save_pretrained(tmp_path)
    if "expert" in config.to_json_string(use_diff=False) and torch.__version__ < "2.11":
        pytest.skip("needs torch 2.11 for a product of experts that can be traced")
    kind = getattr(transformers, f"AutoModelFor{'ImageTextToText' if hasattr(config, 'vision_config') else 'CausalLM'}")
    batch_size, seq_len = (2, 512) if settings else (1, 160)
    workload = Workload(device="cpu", batch_size=batch_size, seq_len=seq_len, lr=1e-3, **settings)
    torch.manual_seed(0)
    measured = profile("LeanAdamW", kind.from_config(config, dtype=workload.weight_dtype).train(), workload)
    estimate = Estimator(str(tmp_path)).estimate("LeanAdamW", workload)
    assert estimate.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)


def test_packed_weights_are_not_advised_to_shrink_or_to_shard(estimator_of, make_llama):
    workload = Workload(device="cpu", seq_len=8, pack_weights=True, step_in_backward=True)
    measured = profile("LeanAdamW", frugal_opt.pack_weights(make_llama()), workload)
    for report in (measured, estimator_of().estimate("LeanAdamW", workload)):
        report.steps = [Step(1, "", (Moment(0, PASSES, Usage(weights=100)),))]
        assert advice(report).endswith("No further setting would lower it much.")


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSN", "Frugal", "GaLore"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpus_scratch_covers_what_the_triton_kernels_ask_for(name, dtype):
    pytest.importorskip("triton", minversion=backends.OLDEST_TRITON)
    backend = backends.load("triton")
    assert scratch.TRITON_WAVE == backend.SCRATCH_BYTES
    model = builder_of("llama-3-8b", False)(dtype)
    del model.model.layers[1:]
    optimizer = build(name, model)
    for entry in param_table_of(optimizer, "test").entries:
        plan, param = entry.plan, entry.param
        assert backend.unsupported(Signature(plan.rule, param.device, dtype, dtype, plan.working_dtypes)) is None
        state_dtypes = tuple(dict(plan.working_dtypes).get(each) for each in backend.STATE_NAMES)
        layout = (plan.view, (0, 0, 0), param.shape, param.stride(), param.stride(), dtype, dtype, state_dtypes)
        asked = backend.choose_kernels("step", "default", False, plan.rule, *layout, True, True).scratch_bytes
        assert asked <= scratch.triton_scratch(plan, dtype) <= asked + 12 * max(param.shape)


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
    assert 0.9 < costs.scratch(tuple(range(len(shapes))), True) / measured.largest.scratch < 1.5


@pytest.mark.parametrize("options", [{"always_train": "head"}, {"update_ratio": 0.3, "exclude": "embedding"}], ids=str)
def test_badams_state_is_that_of_its_fullest_turn(options):
    model = new_model()
    optimizer = build("BAdam", model, update_gap=1, **options)
    held = [frugal_opt.state_bytes(train(optimizer, 1)) for _ in range(3)]
    assert sum(costs_of("BAdam", model, Workload(device="cpu"), **options).states) == max(held)


def test_a_7b_model_pretrains_in_17_gb():
    report = Estimator("llama-7b").estimate("LeanAdamW", Workload("bfloat16", step_in_backward=True, lr=3e-4))
    assert report.parameters == 6_738_415_616
    assert report.largest._replace(activations=0).total < 17e9


def test_qlora_is_within_a_tenth_of_bitsandbytes_and_peft(estimator_of, make_llama, tmp_path):
    import transformers

    pytest.importorskip("bitsandbytes")
    fields = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 6, "vocab_size": 256}
    make_llama(**fields).save_pretrained(tmp_path)
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=packing, device_map="cpu")
    workload = Workload(device="cpu", seq_len=128)
    measured, estimate = profile(QLORA, model.train(), workload), estimator_of(**fields).estimate(QLORA, workload)
    assert estimate.largest.weights == pytest.approx(measured.largest.weights, rel=0.05)
    assert estimate.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.1)


def test_a_classifier_is_estimated_with_its_own_head(config_file):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 4}
    path = config_file(model_type="bert", architectures=["BertForMaskedLM"], vocab_size=999, **sizes)
    peak, left_out = estimate_peak(path, "AdamSN", {}, is_classifier=True, batch_size=4, seq_len=64, device="cpu")

    model = transformers.BertForSequenceClassification(transformers.BertConfig.from_json_file(path))
    optimizer, tokens = frugal_opt.AdamSN(model), torch.randint(2, (4, 64))
    with frugal_opt.profile(model, optimizer, quiet=True) as measured:
        for _ in range(2):
            model(tokens, labels=tokens[:, 0]).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    assert peak == pytest.approx(measured.peak_bytes, rel=0.05) and not left_out


def test_the_classs_options_count():
    peaks = [estimate_peak("llama-tiny", "GaLore", {"rank": rank}, seq_len=8)[0] for rank in (4, 64)]
    assert peaks[0] < peaks[1]
    with pytest.raises(ValueError, match="no estimate for the optimizer Lion"):
        estimate_peak("llama-tiny", "Lion", {})
