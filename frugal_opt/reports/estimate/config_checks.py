"""Reads a model config, and refuses one whose sizes are wrong before anything is built from it.

transformers takes a misspelt size for an extra field and uses its default, and builds any number of layers.
"""

import dataclasses
import difflib
import json
import os
import re
import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from frugal_opt.interop.model_shapes import LLAMA_SIZES, PRESETS

LARGEST_FILE_BYTES = 10_000_000
DEEPEST_NESTING = 20

# The names of each kind of size, with the least and the most that it may be.
_RANGES = (
    (re.compile(r"num_(hidden_)?layers|n_layers?"), 1, 1_000),
    (re.compile(r"(.*_)?(n|num)_(\w+_)?(layers|blocks)|(en|de)coder_layers|depths?"), 0, 1_000),
    (re.compile(r"num_(attention_|key_value_)?heads|n_heads?|(en|de)coder_attention_heads"), 1, 10_000),
    (re.compile(r"(hidden|intermediate)_size|(head_|ffn_|hidden_)?dim|n_(embd|inner)|d_(model|ff|kv)"), 1, 1_000_000),
    (re.compile(r"num_labels|(n|num)_(\w+_)?experts|num_experts_per_tok"), 0, 1_000_000),
    (re.compile(r"vocab_size|n_positions|max_position_embeddings"), 1, 100_000_000),
)
# What other families and other libraries call a size.
_OTHER_NAMES = {
    "num_hidden_layers": re.compile(r"(n|num)_layers?"),
    "num_attention_heads": re.compile(r"(n|num)_heads?"),
    "num_key_value_heads": re.compile(r"(n|num)_kv_heads?"),
    "hidden_size": re.compile(r"dim|d_model|n_embd"),
}
_LLAMA_FLAGS = ("tie_word_embeddings", "attention_bias", "mlp_bias")
_LLAMA_KEYS = (*LLAMA_SIZES, "vocab_size", "num_key_value_heads", "head_dim", *_LLAMA_FLAGS)


def checked_config(model: str, other_names: Collection[str] = ()) -> Any:
    """transformers' config of a preset, a JSON file, a folder that holds `config.json`, or a model on the hub.

    A file with no `model_type` is taken for a LLaMA. No weights are read. Raises ValueError if there is no such model,
    which lists the presets and the `other_names` that the caller knows.
    """
    fields, configs = checked_fields(model), _transformers().AutoConfig
    if fields is not None:
        # Whatever is left out would silently take its value from the 7B model.
        if "model_type" not in fields and (missing := [key for key in LLAMA_SIZES if key not in fields]):
            raise ValueError(f"The model config {model} has no 'model_type' and lacks {', '.join(missing)}.")
        try:
            return configs.for_model(**{"model_type": "llama"} | fields)
        except Exception as error:  # transformers' validators raise classes of their own
            raise ValueError(f"The model config {model} is not valid: {in_brief(error)}") from error

    unknown = f"Model {model!r} is not a preset ({', '.join([*PRESETS, *other_names])}), a file or a folder"
    is_hub_name = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", model) and not model.lower().endswith(".json")
    if not is_hub_name or re.fullmatch(r"llama-[^/]*", model.lower()):
        raise ValueError(f"{unknown}.")
    try:
        config = configs.from_pretrained(model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"{unknown}, and loading it from the hub failed: {in_brief(error)}") from error
    _check(config.to_diff_dict(), model)
    return config


def in_brief(error: Exception) -> str:
    """transformers' messages may list every kind of model."""
    return textwrap.shorten(str(error), 300)


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("Model configs need transformers: pip install 'frugal-opt[recipes]'") from error
    return transformers


def checked_fields(model: str) -> dict[str, Any] | None:
    """The content of a preset or a config file, or None if `model` is neither. A LLaMA needs no transformers."""
    if model.lower() in PRESETS:
        return PRESETS[model.lower()] | {"tie_word_embeddings": False}
    path = Path(os.path.expanduser(model))
    if not path.exists():
        return None
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE_BYTES + 1)
        if len(content) > LARGEST_FILE_BYTES:
            raise ValueError(f"it is larger than {LARGEST_FILE_BYTES:,} bytes")
        fields = json.loads(content)
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"Cannot read the model config {path} as JSON: {error}. Name a config.json.") from error
    if not isinstance(fields, dict):
        raise ValueError(f"The model config {path} must hold one JSON object, not a {type(fields).__name__}.")
    _check(fields, str(path))
    return fields


def _check(fields: dict[str, Any], name: str) -> None:
    level: list[Any] = [fields]
    for _ in range(DEEPEST_NESTING):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        level = [item for item in items if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"The model config {name} is nested over {DEEPEST_NESTING} levels deep. Name a config.json.")
    if problem := next(_problems(fields, None, ""), None):
        raise ValueError(f"The model config {name} is not valid: {problem}")


def _problems(fields: dict[str, Any], declared: Any, prefix: str) -> Iterator[str]:
    """`declared` is the class that the enclosing config expects here, and `prefix` the way to it."""
    kind = _config_class(fields, declared)
    for key, value in fields.items():
        # A few models have a default, such as a head_dim of 0, that would be wrong in another.
        bounds, is_default = _range_of(key), value in (None, getattr(kind, key, None))
        if bounds and not is_default and not _is_within(value, *bounds):
            shown = json.dumps(value)[:40]
            yield f"{prefix}{key} is {shown}. It must be a whole number from {bounds[0]} to {bounds[1]:,}."

    if kind is not None:
        names = [field.name for field in dataclasses.fields(kind)]
        yield from _misspellings(fields, names, kind.attribute_map, prefix)
    elif fields.get("model_type", "llama") == "llama":
        yield from _misspellings(fields, _LLAMA_KEYS, {}, prefix)
        filled = PRESETS["llama-7b"] | fields  # as LlamaConfig would
        heads, shared = filled["num_attention_heads"], filled.get("num_key_value_heads")
        if isinstance(heads, int) and isinstance(shared, int) and shared and heads % shared:
            yield f"{prefix}num_key_value_heads must divide num_attention_heads."

    parts = getattr(kind, "sub_configs", {})
    for key, value in fields.items():
        if key in parts and isinstance(value, dict):
            yield from _problems(value, parts[key], f"{prefix}{key}.")


def _range_of(key: str) -> tuple[int, int] | None:
    return next(((least, most) for names, least, most in _RANGES if names.fullmatch(key)), None)


def _is_within(value: Any, least: int, most: int) -> bool:
    if isinstance(value, list | dict):  # some models have a size for each stage, and 0 for a stage without that part
        items = value.values() if isinstance(value, dict) else value
        return all(item is None or _is_within(item, 0, most) for item in items)
    return type(value) is int and least <= value <= most


def _config_class(fields: dict[str, Any], declared: Any) -> Any:
    """None for a LLaMA, and for a type that transformers will itself refuse."""
    model_type = fields.get("model_type")
    if model_type is None and getattr(declared, "model_type", None) is not None:
        return declared
    if model_type == "llama" or not isinstance(model_type, str):
        return None
    classes = _transformers().CONFIG_MAPPING
    return classes[model_type] if model_type in classes else None  # noqa: SIM401  (`get` finds nothing)


def _misspellings(
    fields: dict[str, Any], names: Collection[str], aliases: dict[str, str], prefix: str
) -> Iterator[str]:
    """Real configs have extra fields, some of them close to a size's name, so a slip is a letter or two at most."""
    given = {aliases.get(key, key) for key in fields}
    sizes = (name for name in (*names, *aliases) if _range_of(name) or name in _LLAMA_FLAGS)
    absent = [name for name in sizes if aliases.get(name, name) not in given]
    for key in fields.keys() - {*names, *aliases, *_LLAMA_KEYS} if absent else ():
        as_long = [name for name in absent if abs(len(name) - len(key)) <= 1]
        meant = difflib.get_close_matches(key.lower(), as_long, 1, 0.87)
        if meant := meant or [name for name, other in _OTHER_NAMES.items() if name in absent and other.fullmatch(key)]:
            yield f"{prefix}{key} is unknown, and {meant[0]} is not given. Correct the name, or give {meant[0]} too."
