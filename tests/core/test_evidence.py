"""`describe` says which evidence decided a role."""

import copy
import re
from pathlib import Path

import torch
from torch import nn

import frugal_opt
from frugal_opt.layout.roles import Evidence


def findings(params, kind=frugal_opt.LeanAdamW, **options):
    optimizer = params if isinstance(params, torch.optim.Optimizer) else kind(params, **options)
    description = frugal_opt.describe(optimizer)
    for row, line in zip(description.parameters, description.splitlines()[2:], strict=False):
        assert re.search(f"{row.role} +{row.evidence} ", line)
    return [(row.role, row.evidence) for row in description.parameters]


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Declaring(nn.ModuleDict):
    def get_output_embeddings(self):
        return self["out"]


def declaring():
    parts = {"table": nn.Embedding(99, 32), "out": linear(32, 50), "emb": linear(32, 40), "lm_head": linear(32, 99)}
    return Declaring(parts)


def test_a_module_outranks_names():
    assert findings(declaring()) == [
        ("embedding", "embedding class"),
        ("head", "declared head"),
        ("matrix", "linear class"),
        ("matrix", "declared head"),
    ]
    assert findings(declaring().named_parameters())[2:] == [("embedding", "name"), ("head", "name")]


def test_a_tied_head_is_an_embedding_by_its_class():
    model = Declaring({"table": nn.Embedding(99, 32), "out": linear(32, 99)})
    model["out"].weight = model["table"].weight
    assert findings(model) == [("embedding", "embedding class")]


def test_an_undeclared_head_is_known_by_the_vocabulary():
    model = nn.Sequential(nn.Embedding(99, 32), linear(32, 48), linear(48, 99))
    assert findings(model)[1:] == [("matrix", "default"), ("head", "vocabulary size")]


def test_what_makes_a_parameter_dense():
    model = nn.ModuleList([nn.Embedding(9, 32), nn.LayerNorm((32, 32), bias=False)])
    model.expert_bias = nn.Parameter(torch.zeros(32, 32))
    assert findings(model) == [("dense", "stacked vectors"), ("dense", "size"), ("dense", "norm class")]


def test_names_outrank_shapes():
    shapes = [(200, 32), (64, 32), (32, 64), (200, 32)]
    params = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    assert findings(params) == [("embedding", "shapes"), *[("matrix", "default")] * 2, ("head", "shapes")]
    names = ["in_proj.weight", "a", "b", "c"]
    assert findings(list(zip(names, params, strict=True)))[0] == ("matrix", "name")


def test_an_option_outranks_everything():
    assert findings(declaring(), role="dense") == [("dense", "option")] * 4
    assert findings(linear(8, 8), frugal_opt.GaLoreAdamW, rank=2) == [("matrix", "option")]


def test_a_checkpoint_and_a_copy_keep_the_role_but_not_its_evidence():
    model = declaring()
    knowing, guessing = frugal_opt.LeanAdamW(model), frugal_opt.LeanAdamW(model.named_parameters())
    assert knowing.state_dict()["param_groups"][0].keys() == guessing.state_dict()["param_groups"][0].keys()
    guessing.load_state_dict(knowing.state_dict())
    for optimizer in (guessing, copy.deepcopy(knowing)):
        assert findings(optimizer)[1:] == [("head", "stored role"), *[("matrix", "stored role")] * 2]


def test_a_module_that_is_added_later_gives_its_evidence():
    optimizer = frugal_opt.LeanAdamW(linear(32, 32))
    optimizer.add_param_group({"params": nn.Embedding(99, 48)})
    assert findings(optimizer)[1] == ("embedding", "embedding class")


def test_the_docs_list_the_same_order():
    page = (Path(__file__).parents[2] / "docs" / "methods.md").read_text()
    section = page.split("### Evidence")[1].split("\n#")[0]
    assert re.findall(r"^\| `([a-z ]+)`", section, re.MULTILINE) == list(Evidence)
