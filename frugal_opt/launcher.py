"""Runs a recipe as `frugal-opt pretrain` or `frugal-opt finetune`.

The recipes import one another by short names, such as `common`. So they are installed as a folder inside the package,
which is put on the path only in the process that runs one.
"""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

# Each command's script, and what it does.
RECIPES = {
    "pretrain": ("pretrain_llama", "pre-train a LLaMA, or compare optimizers on one"),
    "finetune": ("finetune", "fine-tune a pretrained model on chats, text or labelled files"),
}

_INSTALLED = Path(__file__).parent / "_recipes"
_CHECKOUT = Path(__file__).parent.parent / "recipes"


def run_recipe(command: str, arguments: Sequence[str]) -> int:
    sys.path.insert(0, str(_INSTALLED if _INSTALLED.is_dir() else _CHECKOUT))
    try:
        recipe = importlib.import_module(RECIPES[command][0])
    except ModuleNotFoundError as error:
        print(f"frugal-opt: error: {error}. The recipes need: pip install 'frugal-opt[recipes]'", file=sys.stderr)
        return 2
    return recipe.main(arguments, f"frugal-opt {command}")
