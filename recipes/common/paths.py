"""Where the paths in a run's settings lead."""

import os
from pathlib import Path
from typing import Any

from frugal_opt.interop.model_shapes import PRESETS


def with_absolute_paths(given: dict[str, Any]) -> dict[str, Any]:
    """Make local paths absolute, so that a run resumes from any working directory. Hub names and presets stay."""
    result = dict(given)
    for name in ("data", "model", "tokenizer", "chat_template", "cache_dir"):
        if not given.get(name):
            continue
        result[name] = os.fspath(given[name])
        if name == "model" and result[name].lower() in PRESETS:
            result[name] = result[name].lower()
        elif os.path.exists(path := os.path.expanduser(result[name])) or name == "cache_dir":
            result[name] = os.path.abspath(path)
    if files := given.get("validation"):
        listed = files if isinstance(files, list | tuple) else [files]
        result["validation"] = [os.path.abspath(os.path.expanduser(file)) for file in listed]
    return result


def token_cache_folder(cache_dir: str | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "frugal_opt", "tokens")
    return Path(cache_dir or default).expanduser().absolute()
