"""The roles of real architectures at their real widths, and the evidence for them. Some are cut to a few layers."""

import functools
import itertools
import re
from typing import NamedTuple

import pytest
import torch
from torch import nn

import frugal_opt
from frugal_opt.layout.ends import feeds_layers

transformers = pytest.importorskip("transformers")


def by_decay(model):
    """The two nameless groups of `Trainer`, in which no weight is seen to have a bias."""
    norms = {param for part in model.modules() if isinstance(part, nn.LayerNorm) for param in part.parameters()}
    exempt = {param: param in norms or bool(re.search("bias|norm", name)) for name, param in model.named_parameters()}
    return [{"params": [param for param in exempt if exempt[param] == wanted]} for wanted in (False, True)]


FORMS = {
    "module": lambda model: model,
    "named": lambda model: model.named_parameters(),
    "bare": lambda model: model.parameters(),
    "trainer": by_decay,
}


def hub(class_name, **config):
    cls = getattr(transformers, class_name)
    return cls(cls.config_class(**config))


def parts(**named):
    return nn.ModuleDict(list(named.items()))


def mlp(*sizes, bias=True):
    return nn.Sequential(*(nn.Linear(inputs, outputs, bias) for inputs, outputs in itertools.pairwise(sizes)))


def attention(width):
    return parts(qkv=nn.Linear(width, 3 * width), proj=nn.Linear(width, width))


def blocks(width, *order):
    makers = {
        "attn": lambda: attention(width),
        "mlp": lambda: mlp(width, 4 * width, width),
        "adaLN": lambda: nn.Linear(width, 6 * width),
    }
    return nn.ModuleList(parts(**{name: makers[name]() for name in order}) for _ in range(4))


def dit(width=1152):
    return parts(
        x_embedder=nn.Conv2d(4, width, 4, 4),
        t_embedder=mlp(256, width, width),
        y_embedder=parts(embedding_table=nn.Embedding(1001, width)),
        blocks=blocks(width, "attn", "mlp", "adaLN"),
        final_layer=parts(linear=nn.Linear(width, 128), adaLN=nn.Linear(width, 2 * width)),
    )


def dit_with_one_modulation(width=1536):
    return parts(
        patch_embedding=nn.Linear(64, width),
        time_embedding=nn.Linear(256, width),
        modulation=nn.Linear(width, 6 * width),
        blocks=blocks(width, "attn", "mlp"),
        final_layer=nn.Linear(width, 64),
    )


def linear_vit(positions=None):
    """A patch of 16 x 16 x 3 values makes the stem square."""
    model = parts(patch_embedding=nn.Linear(768, 768, False), blocks=blocks(768, "attn", "mlp"), out=mlp(768, 21843))
    if positions:
        model.positions = nn.Parameter(torch.empty(positions, 768))
    return model


def tables(*sizes, width=64):
    return nn.ModuleList(nn.Embedding(size, width) for size in sizes)


def towers(*sizes):
    return nn.ModuleList(parts(table=nn.Embedding(size, sizes[0]), mlp=mlp(*sizes)) for size in (162541, 59047))


def dlrm():
    sizes = (9980333, 36084, 17217, 7378, 20134, 7112, 1442, 61, 9758201, 1333352, 313829, 2208, 11156, 122, 970)
    return parts(tables=tables(*sizes, width=128), bottom=mlp(13, 512, 256, 128), top=mlp(248, 1024, 1024, 512, 256, 1))


def sized(width, inner, heads, **more):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads}
    return sizes | {"num_hidden_layers": 3} | more


class Case(NamedTuple):
    """Tables and head are patterns of their modules' names. Every other weight is a matrix, unless it is too small."""

    build: object
    tables: str = ""
    head: str = ""
    feeds_layers: bool = False
    missed_by_shapes: str = ""  # left a matrix, since the evidence is weak
    missed_by_names: str = ""


def language_model(class_name, tables="embed_tokens", head="", missed="", **config):
    return Case(lambda: hub(class_name, **config), tables, head, feeds_layers=True, missed_by_shapes=missed)


def recommender(build, tables, missed=""):
    return Case(build, tables, missed_by_shapes=missed, missed_by_names=missed)


FEW = {"num_hidden_layers": 3}
CASES = {
    "llama": language_model("LlamaForCausalLM", head="lm_head", **FEW),
    "qwen2, tied": language_model(
        "Qwen2ForCausalLM", **sized(896, 4864, 14, num_key_value_heads=2, tie_word_embeddings=True)
    ),
    "gpt2": language_model("GPT2LMHeadModel", "wte|wpe", n_layer=3),
    "gpt2 medium": language_model("GPT2LMHeadModel", "wte|wpe", n_layer=3, n_embd=1024, n_head=16),
    "bert": language_model("BertForSequenceClassification", "(word|position)_embeddings", num_labels=77, **FEW),
    "t5": language_model("T5ForConditionalGeneration", "shared"),
    "mixtral": language_model("MixtralForCausalLM", head="lm_head", **FEW),
    "irregular layers, tied": language_model(
        "Lfm2ForCausalLM", **sized(1024, 6656, 16, num_hidden_layers=6, full_attn_idxs=[2, 4])
    ),
    "clip": language_model(
        "CLIPModel", "(token|position)_embedding", missed="vision_model.*", text_config=FEW, vision_config=FEW
    ),
    "llava": language_model(
        "LlavaForConditionalGeneration",
        "embed_tokens|position_embedding",
        "lm_head",
        missed="position_embedding",
        text_config={"model_type": "llama", "vocab_size": 32064, **FEW},
        vision_config=sized(1024, 4096, 16, model_type="clip_vision_model", image_size=336, patch_size=14),
    ),
    "qwen2-vl": language_model(
        "Qwen2VLForConditionalGeneration",
        head="lm_head",
        text_config=sized(3584, 18944, 28, num_key_value_heads=4),
        vision_config={"depth": 3},
    ),
    "whisper": language_model(
        "WhisperForConditionalGeneration", "embed_tokens|embed_positions", missed="encoder.embed_positions"
    ),
    "vit": Case(lambda: hub("ViTForImageClassification", num_labels=1000, **FEW)),
    "vit, linear stem": Case(linear_vit),
    "vit, positions first": Case(lambda: linear_vit(positions=197)),
    "resnet": Case(lambda: hub("ResNetForImageClassification", num_labels=1000)),
    "dit": recommender(dit, "embedding_table", missed="embedding_table")._replace(feeds_layers=True),
    "dit, one modulation": Case(dit_with_one_modulation),
    "dit blocks, modulation first": Case(lambda: blocks(1152, "adaLN", "attn", "mlp")),
    "factorisation": recommender(lambda: tables(162541, 59047), r"\d"),
    "factorisation, square": recommender(lambda: tables(50000, 50000), r"\d"),
    "ncf": recommender(lambda: parts(tables=tables(6040, 3706), mlp=mlp(128, 64, 64, 32, 1)), r"tables.\d"),
    "neumf": recommender(lambda: parts(tables=tables(*[6040, 3706] * 2), mlp=mlp(128, 256, 64, 1)), r"tables.\d"),
    "two towers": recommender(lambda: towers(64, 256, 64), "table"),
    "two towers, deep": recommender(lambda: towers(128, 512, 256, 128), "table"),
    "two towers, square": recommender(lambda: towers(64, 64, 64, 64), "table"),
    "dlrm": recommender(dlrm, r"tables.\d+", missed="tables.(6|7|13|14)"),
    "adapters": Case(lambda: parts(k=mlp(4096, 32, 1024, bias=False), v=mlp(4096, 32, 1024, bias=False))),
    "mlp": Case(lambda: mlp(784, 4096, 4096, 1000)),
    "autoencoder": Case(lambda: mlp(784, 256, 64, 256, 784)),
    "sparse autoencoder": Case(lambda: mlp(768, 24576, 768, bias=False)),
}


@functools.cache
def model_of(name):
    with torch.device("meta"):
        return CASES[name].build()


def is_in(pattern, name):
    return bool(pattern and re.search(rf"(^|\.)({pattern})\.weight$", name))


def expected(case, form, name, shape):
    """The role and its evidence."""
    is_experts = "experts" in name
    if len(shape) < 2 or min(shape[-2:] if is_experts else (shape[0], shape[1:].numel())) < 32:
        return "dense", "size"
    missed = {"module": "", "named": case.missed_by_names}.get(form, case.missed_by_shapes)
    if is_in(case.tables, name) and not is_in(missed, name):
        by_name = "name" if case.feeds_layers else "shapes"
        return "embedding", {"module": "embedding class", "named": by_name}.get(form, "shapes")
    if is_in(case.head, name):
        return "head", {"module": "declared head", "named": "name"}.get(form, "shapes")
    # Its name has to be overruled.
    is_misnamed = len(shape) == 2 and is_in("(patch|time)_embedding", name) and form in ("module", "named")
    return "matrix", "name" if is_misnamed else "default"


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("architecture", CASES)
def test_roles_and_their_evidence(architecture, form):
    case, model = CASES[architecture], model_of(architecture)
    optimizer = frugal_opt.LeanAdamW(FORMS[form](model), backend="torch")
    params = [param for group in optimizer.param_groups for param in group["params"]]
    rows = dict(zip(params, frugal_opt.describe(optimizer).parameters, strict=True))
    found = {name: (rows[param].role, rows[param].evidence) for name, param in model.named_parameters()}
    assert found == {name: expected(case, form, name, param.shape) for name, param in model.named_parameters()}

    has_table = any(role == "embedding" for role, _ in found.values())
    assert has_table == bool(case.tables) or form != "module"
    assert feeds_layers(optimizer.param_groups) == (case.feeds_layers and has_table)


def feeds(params):
    return feeds_layers(frugal_opt.LeanAdamW(params, backend="torch").param_groups)


SMALL = {
    "LlamaForCausalLM": {"num_key_value_heads": 1},
    "Qwen3MoeForCausalLM": {"num_key_value_heads": 1, "num_experts": 4, "moe_intermediate_size": 32},
    "Phi3ForCausalLM": {},
    "GPT2LMHeadModel": {},
    "GPTBigCodeForCausalLM": {},
    "BertForMaskedLM": {},
}


@pytest.mark.parametrize(("layers", "tied"), [(1, False), (1, True), (2, True)])
@pytest.mark.parametrize("class_name", SMALL)
def test_the_smallest_language_models_feed_layers(class_name, layers, tied):
    config = sized(32, 128, 4, num_hidden_layers=layers, tie_word_embeddings=tied)
    with torch.device("meta"):
        assert feeds(hub(class_name, **config, **SMALL[class_name]))


def test_a_pipelines_outer_stages_feed_layers():
    model = model_of("llama")
    layer = model.model.layers[1]
    assert feeds(parts(embed_tokens=model.model.embed_tokens, layer=layer))
    assert feeds(parts(layer=layer, norm=model.model.norm, lm_head=model.lm_head))
    assert not feeds(layer)


def test_tables_alone_feed_no_layers():
    model = model_of("llama")
    assert not feeds(parts(embed_tokens=model.model.embed_tokens, lm_head=model.lm_head))


@pytest.mark.parametrize("sizes", [(64, 256, 64), (64, 64, 64), (64, 64, 32), (64, 256, 128, 64)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_towers_after_both_tables_are_no_layers(form, sizes):
    with torch.device("meta"):
        assert not feeds(FORMS[form](parts(tables=tables(59047, 162541), user=mlp(*sizes), item=mlp(*sizes))))


def test_the_option_role_says_what_is_a_table():
    model = model_of("dit")
    table = model.y_embedder.embedding_table.weight
    rest = [param for param in model.parameters() if param is not table]
    assert feeds([{"params": rest}, {"params": [table], "role": "embedding"}])
    assert not feeds([{"params": model, "role": "matrix"}])
