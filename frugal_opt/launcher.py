"""Runs the commands of `frugal-opt` that parse their own flags, and imports each only then.

The recipes import one another by short names, such as `common`. So they are installed as a folder inside the package,
which is put on the path only in the process that runs one.
"""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

# Each command's module, and what it does.
COMMANDS = {
    "pretrain": ("pretrain_llama", "pre-train a LLaMA, or compare optimizers on one"),
    "finetune": ("finetune", "fine-tune a pretrained model on chats, text or labelled files"),
    "check": ("frugal_opt.check", "test and time the compiled kernels on this machine"),
}

_INSTALLED = Path(__file__).parent / "_recipes"
_CHECKOUT = Path(__file__).parent.parent / "recipes"


def run_command(command: str, arguments: Sequence[str]) -> int:
    name, prog = COMMANDS[command][0], f"frugal-opt {command}"
    if name.startswith("frugal_opt."):
        return importlib.import_module(name).main(arguments, prog)
    sys.path.insert(0, str(_INSTALLED if _INSTALLED.is_dir() else _CHECKOUT))
    try:
        recipe = importlib.import_module(name)
    except ModuleNotFoundError as error:
        print(f"frugal-opt: error: {error}. The recipes need: pip install 'frugal-opt[recipes]'", file=sys.stderr)
        return 2
    return recipe.main(arguments, prog)
