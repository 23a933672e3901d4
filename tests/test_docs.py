"""The Python examples in the README and the docs run, and the links between the pages lead somewhere."""

import importlib
import re
from pathlib import Path

import pytest
import torch

import frugal_opt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The whole programs of the first page have test_getting_started.py.
WITH_FRAGMENTS = [page for page in PAGES if "```python" in page.read_text() and page.name != "getting-started.md"]
CLASS_NAMES = [name for name in frugal_opt.__all__ if name[0].isupper()]
EXAMPLE = re.compile(r"(?P<mark><!-- needs [^>]*-->\n+)?```python\n(?P<code>.*?)```", re.DOTALL)


def what_examples_assume():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=128, hidden_size=48, intermediate_size=80, num_attention_heads=2, num_hidden_layers=2
    )
    torch.manual_seed(0)
    tokens = torch.randint(128, (16, 12))
    return {
        "torch": torch,
        "frugal_opt": frugal_opt,
        "model": transformers.LlamaForCausalLM(config),
        "batches": [{"input_ids": batch, "labels": batch} for batch in tokens.split(4)],
        "dataset": [{"input_ids": row, "labels": row} for row in tokens],
    }


@pytest.mark.parametrize("page", WITH_FRAGMENTS, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    namespace = what_examples_assume()
    for example in EXAMPLE.finditer(page.read_text()):
        code = compile(example["code"], page.name, "exec")
        if not example["mark"]:
            exec(code, namespace)
    assert all(param.isfinite().all() for param in namespace["model"].parameters())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)# ]*)#?([^) ]*)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], target


def test_the_contributors_projection_chooses_what_it_says(monkeypatch):
    namespace = dict(vars(frugal_opt.projections.selections))
    exec(EXAMPLE.search((ROOT / "docs" / "contributing.md").read_text())["code"], namespace)
    monkeypatch.setitem(frugal_opt.projections.LOW_RANK, "topk", namespace["HeaviestColumns"]())
    param = torch.zeros(3, 2, requires_grad=True)
    param.grad = torch.tensor([[2.0, 1], [0, 1], [0, -1]])  # the first column has the larger norm
    frugal_opt.GaLore([param], projection="topk", rank=1, role="matrix").step()
    assert param.any(0).tolist() == [False, True]


@pytest.mark.parametrize(
    ("file", "function"),
    re.findall(r'\]\(\.\./tests/(\S+)\.py "(\w+)"\)', (ROOT / "docs/compatibility.md").read_text()),
)
def test_each_row_of_the_compatibility_table_has_a_test_for_every_class(file, function):
    test = getattr(importlib.import_module(file.replace("/", ".")), function)
    cases = [case for mark in test.pytestmark if mark.name == "parametrize" for case in mark.args[1]]

    def classes_in(cases):
        return {value for case in cases for value in values_of(case) if value in CLASS_NAMES}

    def values_of(case):
        values = getattr(case, "values", case)
        return values if isinstance(values, tuple) else (values,)

    assert classes_in(cases) == set(CLASS_NAMES)
    assert classes_in(case for case in cases if not getattr(case, "marks", ())), "none of them runs by default"
