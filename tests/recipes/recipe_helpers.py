"""Shared by the recipe's tests, and importable by the processes that they start."""

import json
import os
import random
import signal
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "recipes" / "pretrain_llama.py"
MICRO_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 300,
    "attention_dropout": 0.1,
}
# Its subspace changes between checkpoints.
LEAN = "LeanAdamW:update_gap=2"


def sentences(count, seed=0):
    rng = random.Random(seed)
    words = [["The cat", "A dog", "My aunt"], ["sees", "paints", "follows"], ["the moon", "a boat", "some bread"]]
    return [f"{' '.join(map(rng.choice, words))} {rng.randrange(100)} times." for _ in range(count)]


def json_lines(texts, field="text"):
    return "".join(json.dumps({field: text}) + "\n" for text in texts)


def flags(settings):
    arguments = []
    for name, value in settings.items():
        values = value if isinstance(value, tuple) else () if value is True else (value,)
        arguments += ["--" + name.replace("_", "-"), *map(str, values)]
    return arguments


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def metrics(folder):
    return [strict_json(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def assert_same_run(folder, expected):
    for name in ("metrics.jsonl", "model/model.safetensors"):
        assert (folder / name).read_bytes() == (expected / name).read_bytes(), name
    ours, theirs = (strict_json((path / "summary.json").read_text()) for path in (folder, expected))
    for key in ("initial_perplexity", "validation_perplexity", "optimizer_state_bytes", "tokens"):
        assert ours[key] == theirs[key], key
    assert not list(folder.rglob("*.partial"))


def signal_after(target, call, number, patch=setattr):
    """Send this process a signal when the function named `target` returns for the `call`-th time."""
    import pkgutil

    owner_name, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original, calls = getattr(owner, name), []

    def wrapper(*arguments, **keywords):
        result = original(*arguments, **keywords)
        calls.append(None)
        if len(calls) == call:
            os.kill(os.getpid(), number)
        return result

    patch(owner, name, wrapper)


def run_until_killed(arguments, target, call, slot):
    import pretrain_llama

    pretrain_llama.plot_loss = lambda *arguments: None
    signal_after(target, call, signal.SIGKILL)
    pretrain_llama.main(arguments)


def print_to_a_closed_pipe(slot):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    print("A validation", flush=True)


def train_unless_adamw(run, plan, corpus, slot):
    import pretrain_llama

    if plan.settings.optimizer == ("AdamW",):
        os.kill(os.getpid(), signal.SIGKILL)
    return pretrain_llama.train(run, plan, corpus, slot)
