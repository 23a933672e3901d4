"""Rules of the architecture that import-linter cannot see."""

import ast
import re
from pathlib import Path

import frugal_opt
from frugal_opt.projections import PROJECTIONS

ROOT = Path(__file__).parent.parent


def nodes(*folders, but=()):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        if not (name := path.relative_to(ROOT).as_posix()).startswith(but):
            yield from ((name, node) for node in ast.walk(ast.parse(path.read_text())))


def test_kernels_import_nothing_above_the_backends():
    below = (
        "frugal_opt.kernels",
        "frugal_opt.backends",
        "frugal_opt.compat",
        "frugal_opt.numerics",
        "frugal_opt.specs",
    )
    modules = {node.module for _, node in nodes("kernels") if isinstance(node, ast.ImportFrom)}
    assert {name for name in modules if name and name.startswith("frugal_opt") and not name.startswith(below)} == set()


def test_nothing_reaches_into_the_optimizers_private_members():
    private = {name for name in vars(frugal_opt.PartitionedOptimizer) if name[0] == "_" and name[-1] != "_"}
    assert "_param_table" in private
    everything = nodes(
        "frugal_opt",
        "recipes",
        "benchmarks",
        but=("frugal_opt/optimizer/__init__", "frugal_opt/optimizer/param_table", "frugal_opt/presets"),
    )
    uses = ((name, node) for name, node in everything if isinstance(node, ast.Attribute) and node.attr in private)
    assert [name for name, node in uses if ast.unparse(node.value) != "self"] == []


def test_nothing_tests_for_a_projection_by_name():
    def names_one(node):
        literals = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
        return re.search(r"projection('\])?$", ast.unparse(node.left)) and literals & {*PROJECTIONS}

    comparisons = (pair for pair in nodes("frugal_opt", "kernels", "benchmarks") if isinstance(pair[1], ast.Compare))
    assert [name for name, node in comparisons if names_one(node)] == []
