"""Describes what a release promises: names, signatures, flags, pickles and weights on fixed gradients.

Run in a checkout of a new release, `python -m tests.released.surface FOLDER` writes that release's files. Those of
older releases never change.
"""

import argparse
import inspect
import json
import pickle
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import frugal_opt

ROOT = Path(frugal_opt.__file__).parent.parent
SCRIPTS = ["frugal_opt/__main__.py", "recipes/pretrain_llama.py", "recipes/finetune.py"]
CLASSES = [name for name in frugal_opt.__all__ if name[0].isupper()]
GAP = {"update_gap": 3}
CASES = {
    **{name: {} for name in ("LeanAdamW", "AdamSN", "RMSPropSN", "AdaGradSN")},
    **dict.fromkeys(("AdamSNSM", "AdaGradSNSM", "SGDSM", "Frugal", "GaLore", "BAdam"), GAP),
    "GaLoreAdamW": {"rank": 4, "update_proj_gap": 3},
    "PartitionedOptimizer": {"projection": "random", "on_refresh": "carry", "step_size": "sum", **GAP},
    "LeanAdamW head": {"head_momentum": True, "maximize": True, "rank": 5, **GAP},
    "LeanAdamW power": {"projection": "power", "on_refresh": "reset", **GAP},
    "AdamSNSM topk": {"projection": "topk", "on_refresh": "carry", "subset": 7, **GAP},
    "Frugal rows": {"projection": "rows", "stateful": "sgdm", **GAP},
    "Frugal coordinates": {"projection": "coordinates", "on_refresh": "carry", **GAP},
    "Frugal random order": {"block_order": "random", "density": 0.5, "on_refresh": "keep", "seed": 5, **GAP},
    "GaLore both": {"projection": "tracking", "side": "both", "on_refresh": "carry", **GAP},
    "BAdam frozen": {"freeze_inactive": True, "block_order": "mirror", **GAP},
}
PICKLED_AT, STEPS = 4, 23


def signature_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, repr(each.default)] for each in parameters]


def members_of(value):
    """Each public member of something that the package returns, with its signature if it is a method."""
    kind = type(value)
    return {
        name: signature_of(getattr(kind, name)) if inspect.isfunction(getattr(kind, name, None)) else None
        for name in dir(value)
        if not name.startswith("_") and not hasattr(str, name) and not hasattr(tuple, name)
    }


def python_surface():
    optimizer = frugal_opt.LeanAdamW(nn.Linear(32, 32))
    description, handle = frugal_opt.describe(optimizer), frugal_opt.step_in_backward(optimizer)
    returned = {"describe": description, "describe.parameters": description.parameters[0], "step_in_backward": handle}
    surface = {
        "signatures": {name: signature_of(getattr(frugal_opt, name)) for name in frugal_opt.__all__},
        "modules": {name: getattr(frugal_opt, name).__module__ for name in CLASSES},
        "defaults": {name: _reprs(getattr(frugal_opt, name)([torch.zeros(1)]).defaults) for name in CLASSES},
        "members": {name: members_of(value) for name, value in returned.items()},
    }
    handle.remove()
    return surface


def _reprs(options):
    return {name: repr(value) for name, value in options.items()}


class _Parsed(BaseException):
    pass


def flags_of(script):
    """Each flag's number of values and its choices, from the script's own parser."""

    def stop(parser, *args, **kwargs):
        raise _Parsed(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop), mock.patch.object(sys, "argv", [script]):
        try:
            runpy.run_path(str(ROOT / script), run_name="__main__")
        except _Parsed as parsed:
            return dict(_flags(parsed.args[0]))
    raise AssertionError(f"{script} parsed no arguments")


def _flags(parser, prefix=""):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _flags(inner, f"{command} ")
        else:
            for name in action.option_strings or [action.dest]:
                yield prefix + name, {"nargs": action.nargs, "choices": sorted(map(str, action.choices or ()))}


def _wave(shape, seed):
    return torch.arange(shape.numel(), dtype=torch.float64).square().add(seed).mul(seed + 1).sin().view(shape).float()


def start(case, **options):
    model = nn.Sequential(nn.Embedding(40, 32), nn.Linear(32, 36), nn.Linear(36, 32), nn.Linear(32, 40, bias=False))
    for place, param in enumerate(model.parameters()):
        param.data = 0.1 * _wave(param.shape, 1000 + place)
    return getattr(frugal_opt, case.split()[0])(model, lr=0.01, **CASES[case], **options)


def go_on(optimizer, steps):
    """Returns every fifth weight."""
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        for place, param in enumerate(params):
            param.grad = _wave(param.shape, 10 * step + place) if param.requires_grad else None
        optimizer.step()
    optimizer.zero_grad()
    return torch.cat([param.detach().flatten() for param in params])[::5].clone()


if __name__ == "__main__":
    folder = Path(sys.argv[1], frugal_opt.__version__)
    folder.mkdir()
    surface = python_surface() | {"flags": {script: flags_of(script) for script in SCRIPTS}}
    (folder / "surface.json").write_text(json.dumps(surface, sort_keys=True) + "\n")
    weights, pickles = {}, {}
    for case in CASES:
        optimizer = start(case, backend="torch")
        go_on(optimizer, range(PICKLED_AT))
        if case in CLASSES:
            pickles[case] = pickle.dumps(optimizer)
        weights[case] = go_on(optimizer, range(PICKLED_AT, STEPS))
    torch.save(weights, folder / "weights.pt")
    (folder / "optimizers.pickle").write_bytes(pickle.dumps(pickles))
