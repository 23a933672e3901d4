"""Roles and blocks on real architectures, in every form in which a model reaches an optimizer."""

import functools
import itertools
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import frugal_opt

transformers = pytest.importorskip("transformers")

WIDTH, MLP, POSITIONS = 64, 96, 40
NO_DECAY = re.compile(r"bias|norm|\.ln_", re.IGNORECASE)

FORMS = {
    "module": lambda model: model,
    "named": lambda model: model.named_parameters(),
    "bare": lambda model: model.parameters(),
    "trainer": lambda model: [{"params": [param for _, param in group]} for group in by_decay(model)],
    "trainer, named": lambda model: [{"params": group} for group in by_decay(model)],
    "vectors first": lambda model: [{"params": [param for _, param in group]} for group in by_decay(model)[::-1]],
}


def by_decay(model):
    named = list(model.named_parameters())
    return [[item for item in named if bool(NO_DECAY.search(item[0])) == exempt] for exempt in (False, True)]


def create(class_name, device="meta", **config):
    cls = getattr(transformers, class_name)
    with torch.device(device):
        return cls(cls.config_class(**config))


@functools.cache
def language_model(family, layers=2, vocabulary=200, tied=False, mlp=MLP, positions=POSITIONS, width=WIDTH):
    class_name, own = FAMILIES[family]
    config = {"vocab_size": vocabulary, "tie_word_embeddings": tied, "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        config |= {"n_embd": width, "n_inner": mlp, "n_head": 4, "n_layer": layers, "n_positions": positions}
    elif family.startswith("t5"):
        config |= {"d_model": width, "d_ff": mlp, "d_kv": width // 4, "num_heads": 4, "num_layers": layers}
    else:
        config |= {"hidden_size": width, "num_attention_heads": 4, "num_hidden_layers": layers}
        config |= {"ffn_dim" if family == "opt" else "intermediate_size": mlp, "max_position_embeddings": positions}
    model = create(class_name, **config, **own)
    if family.startswith("t5") and not tied:  # its config always ties them
        model.lm_head.weight = nn.Parameter(torch.empty_like(model.lm_head.weight))
    return model


FAMILIES = {
    "llama": ("LlamaForCausalLM", {}),
    "llama gqa": ("LlamaForCausalLM", {"num_key_value_heads": 2}),
    "llama mqa": ("LlamaForCausalLM", {"num_key_value_heads": 1}),
    "qwen2": ("Qwen2ForCausalLM", {"num_key_value_heads": 2}),
    "qwen3": ("Qwen3ForCausalLM", {"num_key_value_heads": 2, "head_dim": 32}),
    "mixtral": ("MixtralForCausalLM", {"num_key_value_heads": 2, "num_local_experts": 4}),
    "gpt2": ("GPT2LMHeadModel", {}),
    "neox": ("GPTNeoXForCausalLM", {}),
    "opt": ("OPTForCausalLM", {}),
    "bert": ("BertModel", {}),
    "bert mlm": ("BertForMaskedLM", {}),
    "bert pretraining": ("BertForPreTraining", {}),
    "bert classifier": ("BertForSequenceClassification", {}),
    "roberta": ("RobertaForMaskedLM", {}),
    "t5": ("T5ForConditionalGeneration", {}),
    "t5 gated": ("T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu"}),
}


def rows_of(model, form):
    """Each parameter's description under BAdam, by name."""
    optimizer = frugal_opt.BAdam(FORMS[form](model) if isinstance(form, str) else form, backend="torch")
    names = {param: name for name, param in model.named_parameters()}
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return {names[param]: row for param, row in zip(params, frugal_opt.describe(optimizer).parameters, strict=True)}


def true_roles(model, head=None):
    tables = {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    head = getattr(head or getattr(model, "get_output_embeddings", lambda: None)(), "weight", None)
    roles = {}
    for name, param in model.named_parameters():
        sides = (len(param), param.shape[1:].numel()) if param.ndim == 4 else param.shape[-2:]
        if param.ndim < 2 or min(sides) < 32 or param.shape[0] == 1:
            roles[name] = "dense"
        else:
            roles[name] = "embedding" if param in tables else "head" if param is head else "matrix"
    return roles


def assert_roles(model, form, head=None):
    rows = rows_of(model, form)
    assert {name: row.role for name, row in rows.items()} == true_roles(model, head), form
    return rows


def assert_blocks_are_layers(model, rows, form):
    """Each layer is one block, in the model's order, and shares it with no weight from outside."""
    layers, outside = {}, set()
    for name, param in model.named_parameters():
        if match := re.match(r".*?\b(layers?|h|block)\.\d+\.", name):
            layers.setdefault(match[0], set()).add(rows[name].block)
        elif param.ndim > 1:
            outside.add(rows[name].block)
    assert all(len(blocks) == 1 for blocks in layers.values()), (form, layers)
    numbers = [block for (block,) in layers.values()]
    assert numbers == list(range(numbers[0], numbers[0] + len(layers))), form
    assert outside.isdisjoint(numbers), form
    assert {row.block for row in rows.values()} == {*outside, *numbers}, form
    assert outside <= {0, numbers[-1] + 1}, form


def check(model, forms=FORMS, head=None):
    for form in forms:
        assert_blocks_are_layers(model, assert_roles(model, form, head), form)


@pytest.mark.parametrize(("layers", "tied"), [(1, False), (1, True), (2, True), (3, False)])
@pytest.mark.parametrize("family", FAMILIES)
def test_language_models(family, layers, tied):
    check(language_model(family, layers, tied=tied))


COINCIDENCES = {
    "vocabulary is the width": {"vocabulary": WIDTH},
    "vocabulary is the mlp": {"vocabulary": MLP},
    "vocabulary is the positions": {"vocabulary": POSITIONS},
    "vocabulary is three widths": {"vocabulary": 3 * WIDTH},
    "vocabulary is the keys": {"vocabulary": WIDTH // 2},
    "vocabulary below the width": {"vocabulary": 50},
    "vocabulary of letters": {"vocabulary": 27},
    "positions are the width": {"positions": WIDTH},
    "positions are the mlp": {"positions": MLP},
    "vocabulary and positions are the width": {"vocabulary": WIDTH, "positions": WIDTH},
    "vocabulary and positions are the mlp": {"vocabulary": MLP, "positions": MLP},
    "mlp is three widths": {"mlp": 3 * WIDTH},
    "mlp below the width": {"mlp": 37},
    "all is thin": {"width": 16},
}


@pytest.mark.parametrize(("layers", "tied"), [(1, True), (2, False)])
@pytest.mark.parametrize("family", ["llama", "llama gqa", "gpt2", "bert pretraining", "t5"])
@pytest.mark.parametrize("sizes", COINCIDENCES)
def test_sizes_that_coincide(sizes, family, layers, tied):
    model = language_model(family, layers, tied=tied, **COINCIDENCES[sizes])
    if COINCIDENCES[sizes].get("vocabulary") == WIDTH:
        # A square table has the shape of a projector, so only names can tell.
        check(model, ["module", "named"])
        assert {row.role for row in rows_of(model, "bare").values()} == {"matrix", "dense"}
    else:
        check(model, ["module", "bare", "trainer"])


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("vocabulary", [200, WIDTH])
@pytest.mark.parametrize("family", ["llama", "llama gqa", "gpt2"])
def test_an_mlp_as_wide_as_the_model(family, vocabulary, tied):
    forms = ["module", "named"] if vocabulary == WIDTH else ["module", "named", "bare"]
    check(language_model(family, vocabulary=vocabulary, tied=tied, mlp=WIDTH), forms)


@pytest.mark.parametrize("family", ["llama", "llama gqa", "mixtral", "gpt2", "bert"])
@pytest.mark.parametrize("layers", [1, 2])
def test_layers_without_their_model_have_no_table(family, layers):
    stack = next(part for part in language_model(family, layers).modules() if isinstance(part, nn.ModuleList))
    check(nn.ModuleDict({"layers": stack}))


@pytest.mark.parametrize("ends_first", [True, False])
def test_the_ends_in_a_group_of_their_own(ends_first):
    model = language_model("llama")
    groups = [
        {"params": [param for name, param in model.named_parameters() if ("proj" in name) == inside]}
        for inside in (not ends_first, ends_first)
    ]
    assert_roles(model, groups)


def test_a_language_model_without_attention():
    model = create("MambaForCausalLM", hidden_size=WIDTH, num_hidden_layers=2, vocab_size=200)
    check(model, ["module", "named"])
    assert_roles(model, "bare")


def test_a_wrapped_model():
    inner = language_model("llama")
    check(nn.Sequential(inner), head=inner.lm_head)
    check(nn.ModuleDict({"module": inner}), head=inner.lm_head)


@pytest.mark.parametrize("rank", [4, 32])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], "all-linear"], ids=["q and v", "all"])
def test_lora(targets, rank):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        language_model.__wrapped__("llama gqa", 3, width=128, mlp=160), peft.LoraConfig(r=rank, target_modules=targets)
    )
    for form in FORMS:
        assert_roles(model, form)
    adapters = {name: param for name, param in model.named_parameters() if param.requires_grad}
    for form in (*FORMS, list(adapters.items()), list(adapters.values())):
        rows = rows_of(model, form)
        assert {rows[name].role for name in adapters} == {"matrix" if rank == 32 else "dense"}
        pairs = {(int(re.search(r"layers\.(\d)", name)[1]), rows[name].block) for name in adapters}
        assert len(pairs) == len({block for _, block in pairs}) == 3


def vit(device="meta", layers=2):
    sizes = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_attention_heads": 4, "num_hidden_layers": layers}
    return create("ViTForImageClassification", device, image_size=24, patch_size=4, num_labels=40, **sizes)


def resnet(device="meta"):
    sizes = {"embedding_size": 32, "hidden_sizes": [32, 48], "depths": [1, 2], "layer_type": "basic"}
    return create("ResNetForImageClassification", device, num_labels=40, **sizes)


@pytest.mark.parametrize("layers", [1, 2, 3])
def test_vit(layers):
    check(vit(layers=layers))


@pytest.mark.parametrize("form", FORMS)
def test_resnet(form):
    assert_roles(resnet(), form)


@pytest.mark.parametrize("form", ["module", "bare"])
def test_a_batch_norm_stays_with_its_convolution(form):
    rows = rows_of(resnet(), form)
    for name, row in rows.items():
        assert row.block == rows[re.sub(r"normalization\.\w+", "convolution.weight", name)].block
    assert len({row.block for row in rows.values()}) >= 4


@pytest.mark.parametrize("name", ["LeanAdamW", "AdamSNSM", "Frugal", "GaLore", "BAdam"])
@pytest.mark.parametrize(
    ("architecture", "memory_format"),
    [(vit, torch.contiguous_format), (resnet, torch.contiguous_format), (resnet, torch.channels_last)],
    ids=["vit", "resnet", "resnet, channels last"],
)
def test_vision_models_train(architecture, memory_format, name):
    torch.manual_seed(0)
    model = architecture("cpu").to(memory_format=memory_format)
    images = torch.randn(4, 3, 24, 24).contiguous(memory_format=memory_format)
    strides = [param.stride() for param in model.parameters()]
    optimizer, losses = getattr(frugal_opt, name)(model.parameters(), lr=5e-3, update_gap=2), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(images, labels=torch.arange(4)).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.75 * losses[0]
    assert strides == [param.stride() for param in model.parameters()]


def encoder(layers):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, MLP)
    return nn.TransformerEncoder(layer, layers, norm=nn.LayerNorm(WIDTH), enable_nested_tensor=False)


@pytest.mark.parametrize("layers", [1, 3])
def test_torchs_transformer(layers):
    check(encoder(layers))
    check(nn.Sequential(nn.Linear(WIDTH, WIDTH), encoder(layers), nn.Linear(WIDTH, 40)), ["module", "named", "bare"])
    model = nn.Sequential(nn.Embedding(200, WIDTH), encoder(layers), nn.Linear(WIDTH, 200))
    check(model, head=model[-1])


def test_torchs_encoder_and_decoder():
    check(nn.Transformer(WIDTH, 4, 2, 2, MLP, batch_first=True), ["module", "named", "bare"])


@pytest.mark.parametrize("form", ["module", "named", "bare"])
@pytest.mark.parametrize(
    "parts",
    [
        lambda: [nn.Linear(WIDTH, 200)],
        lambda: [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 200, bias=False)],
        lambda: [nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 200)],
        lambda: [nn.Linear(WIDTH, MLP, bias=False), nn.Linear(MLP, WIDTH, bias=False), nn.Linear(WIDTH, 200, False)],
        lambda: [nn.LSTM(WIDTH, WIDTH, 2), nn.Linear(WIDTH, 200)],
    ],
    ids=["linear", "norm", "hidden layer", "no biases", "lstm"],
)
def test_embedding_and_linear(parts, form):
    model = nn.Sequential(nn.Embedding(200, WIDTH), *parts())
    assert_roles(model, form, head=model[-1])


def test_a_module_shows_what_shapes_cannot():
    model = nn.Sequential(nn.Embedding(100, WIDTH), nn.Linear(WIDTH, MLP), nn.Linear(MLP, 100))
    assert_roles(model, "module", head=model[-1])


@pytest.mark.parametrize("form", ["module", "named", "bare"])
@pytest.mark.parametrize("norm", [nn.Identity, nn.LayerNorm])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("sizes", [(784, 128, 64, 10), (64,) * 4, (64,) * 7, (32, 512, 32), (32, 64, 32, 64)], ids=str)
def test_an_mlp_has_no_table_and_each_matrix_is_a_block(sizes, bias, norm, form):
    pairs = [(nn.Linear(inputs, outputs, bias), norm(outputs)) for inputs, outputs in itertools.pairwise(sizes)]
    model = nn.Sequential(*itertools.chain(*pairs))
    assert_roles(model, form)
    assert all(row.block == int(name.split(".")[0]) // 2 for name, row in rows_of(model, form).items())


def meta_parameters(shapes):
    return [nn.Parameter(torch.empty(shape, device="meta")) for shape in shapes]


@pytest.mark.parametrize(
    "shapes",
    [
        [(1024, 32)],
        [(1024, 32), (32,)],
        [(128, 64)] * 2,
        [(128, 64)] * 3,
        [(64, 64)] * 5,
        [(128, 64), (64, 128), (64,)],
        [(128, 64), (64, 64), (64,)],
        [(96, 64), (96, 64), (64, 96), (64,)],
        [(96, 64), (96, 64), (64, 96)] * 2,
    ],
    ids=str,
)
def test_loose_matrices_are_matrices(shapes):
    rows = frugal_opt.describe(frugal_opt.LeanAdamW(meta_parameters(shapes))).parameters
    assert [row.role for row in rows] == ["matrix" if len(shape) == 2 else "dense" for shape in shapes]


def test_a_prefix_matches_whole_parts_of_a_name():
    model = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(12))
    rows = frugal_opt.describe(frugal_opt.BAdam(model, blocks=["1", ["3.", "4.weight"]])).parameters
    assert {row.name: row.block for row in rows if row.block is not None} == {
        "1.weight": 0,
        "3.weight": 1,
        "4.weight": 1,
    }
    with pytest.raises(ValueError, match="needs the parameters' names"):
        frugal_opt.BAdam(model.parameters(), blocks=["1"])


def test_each_group_may_give_its_own_blocks():
    named = list(nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(5)).named_parameters())
    groups = [
        {"params": named[:2], "blocks": ["1"]},
        {"params": named[2:4], "blocks": ["3", "2"]},
        {"params": named[4:]},
    ]
    first, second, (inferred,) = (group["param_blocks"] for group in frugal_opt.BAdam(groups).param_groups)
    assert (first, second) == ([-1, 0], [2, 1])
    assert inferred > 2


def test_a_table_that_grows_past_the_threshold_is_compressed():
    model = nn.Sequential(nn.Embedding(27, WIDTH), nn.Linear(WIDTH, 27))
    optimizer = frugal_opt.LeanAdamW(model)
    for param in model.parameters():
        param.data = torch.zeros(40, *param.shape[1:])
    assert [row.role for row in frugal_opt.describe(optimizer).parameters] == ["embedding", "head", "dense"]


def test_modules_in_separate_groups_keep_their_layers_apart():
    optimizer = frugal_opt.BAdam([{"params": encoder(2)}, {"params": encoder(2)}])
    assert [set(group["param_blocks"]) for group in optimizer.param_groups] == [{0, 1}, {2, 3}]


def test_a_nameless_group_added_later_leaves_the_named_layers_alone():
    optimizer = frugal_opt.BAdam(language_model("t5"))
    before = list(optimizer.param_groups[0]["param_blocks"])
    optimizer.add_param_group({"params": meta_parameters([(10, WIDTH), (10,)])})
    assert optimizer.param_groups[0]["param_blocks"] == before


def test_thousands_of_unfused_experts():
    expert = [(MLP, WIDTH), (WIDTH, MLP), (MLP, WIDTH)]
    layer = [*[(WIDTH, WIDTH)] * 4, (128, WIDTH), *expert * 128, (WIDTH,), (WIDTH,)]
    (group,) = frugal_opt.BAdam(meta_parameters([(200, WIDTH), *layer * 12, (WIDTH,), (200, WIDTH)])).param_groups
    assert group["param_blocks"] == [0, *(block + 1 for block in range(12) for _ in layer), 12, 13]


@pytest.mark.parametrize("form", ["module", "named", "bare"])
def test_the_biases_of_fused_experts_are_dense(form):
    shapes = {"router": (32, 64), "up": (32, 64, 96), "up_bias": (32, 96), "down": (32, 96, 64), "down_bias": (32, 64)}
    model = nn.ParameterDict(list(zip(shapes, meta_parameters(shapes.values()), strict=True)))
    assert [name for name, row in rows_of(model, form).items() if row.role == "dense"] == ["up_bias", "down_bias"]


@pytest.mark.parametrize(
    ("name", "shape"),
    [("q_norm.weight", (64, 128)), ("A_log", (128, 64)), ("position_bias_table", (169, 32)), ("shift", (32, 1, 64))],
)
def test_other_stacks_of_vectors_are_dense(name, shape):
    optimizer = frugal_opt.LeanAdamW([(f"mixer.{name}", *meta_parameters([shape]))])
    assert frugal_opt.describe(optimizer).parameters[0].role == "dense"


def test_a_layers_class_outweighs_its_name_for_good():
    optimizer = frugal_opt.LeanAdamW(nn.ModuleDict({"ln": nn.LayerNorm((32, 32)), "to_norm": nn.Linear(32, 32, False)}))
    optimizer.add_param_group({"params": meta_parameters([(4,)])})
    assert [row.role for row in frugal_opt.describe(optimizer).parameters] == ["dense", "dense", "matrix", "dense"]


SIZES = st.sampled_from([0, 2, 32, 64, 96])
ANY_SHAPE = st.one_of(st.tuples(SIZES), st.tuples(SIZES, SIZES), st.just((32, 32)), st.lists(SIZES, max_size=4))
ANY_NAME = st.lists(st.sampled_from(["0", "1", "layers", "embed", "lm_head", "weight", ""]), max_size=4).map(".".join)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.booleans(), st.lists(st.tuples(ANY_NAME, ANY_SHAPE), max_size=12)), min_size=1, max_size=3)
)
def test_any_list_of_parameters_gets_roles_and_consecutive_blocks(described):
    groups = []
    for named, items in described:
        params = meta_parameters([shape for _, shape in items])
        groups.append({"params": list(zip([name for name, _ in items], params, strict=True)) if named else params})
    rows = frugal_opt.describe(frugal_opt.BAdam(groups)).parameters
    blocks = {row.block for row in rows}
    assert blocks == set(range(len(blocks)))
    assert all(row.role == "dense" for row in rows if len(row.shape) < 2)


@pytest.mark.parametrize("family", ["llama", "bert mlm"])
def test_with_the_ends_excluded_each_turn_is_a_layer(family):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    model = create(FAMILIES[family][0], "cpu", vocab_size=50, max_position_embeddings=POSITIONS, **sizes)
    optimizer = frugal_opt.BAdam(model, exclude=["embedding", "head"], update_gap=1, block_order="ascending")
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    before = {name: param.clone() for name, param in model.named_parameters()}
    optimizer.step()
    moved = {name for name, param in model.named_parameters() if not torch.equal(param, before[name])}
    assert moved == {name for name in before if ".0." in name}


@pytest.mark.parametrize("name", ["LeanAdamW", "LeanMuon"])
def test_loras_b_matrices_alone_are_no_tables_also_when_resumed(name):
    def roles(optimizer):
        return {row.role for row in frugal_opt.describe(optimizer).parameters}

    params = [nn.Parameter(torch.zeros(rows, 32)) for rows in (1024, 640) * 2]
    optimizer = getattr(frugal_opt, name)(params)
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer.step()
    assert roles(optimizer) == {"matrix"}
    resumed = getattr(frugal_opt, name)(params)
    assert roles(resumed) == {"embedding"}  # as for tables of those shapes
    resumed.load_state_dict(optimizer.state_dict())
    assert roles(resumed) == {"matrix"}
