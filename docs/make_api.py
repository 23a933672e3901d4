"""Writes docs/api.md from the docstrings: `python docs/make_api.py`."""

import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import frugal_opt
from frugal_opt.backward.handle import BackwardHandle
from frugal_opt.optimizer.option_help import COMMON, MEANINGS, entries

PAGE = Path(__file__).with_name("api.md")
FIRST = ("LeanAdamW", "LeanMuon", "step_in_backward", "configure_trainer", "chunk_loss", "describe")
SECTION = re.compile(r"^(Args|Returns|Raises|Example):\n", re.MULTILINE)
# What many entries share, and the page says once.
ADAMW = "lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01, amsgrad=False"
DECOUPLED = " Weight decay is decoupled."
ANY_OPTIMIZER = "One of frugal_opt's optimizers."


def sections_of(subject: Any) -> dict[str, str]:
    """The text before the first section has the key ""."""
    parts = ["", *SECTION.split(inspect.cleandoc(subject.__doc__))]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def arguments_of(subject: Any) -> dict[str, str]:
    return entries(sections_of(subject).get("Args", ""))


def anchor_of(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def link(found: re.Match[str]) -> str:
    """A docstring's `docs/page.md#anchor`, under the title that it has there."""
    headings = re.findall(r"^#+ (.*)", PAGE.with_name(found["page"]).read_text("utf-8"), re.MULTILINE)
    titles = [heading for heading in headings if found["anchor"] in (None, anchor_of(heading))]
    if not titles:
        raise ValueError(f"A docstring points to {found[0]}, but that page has no such heading.")
    return f"[{titles[0]}]({found[0].removeprefix('docs/')})"


def table(header: str, rows: dict[str, str]) -> str:
    lines = [f"| {name} | {' '.join(text.split())} |" for name, text in rows.items()]
    return "\n".join([f"| {header} | Meaning |", "|---|---|", *lines]) if rows else ""


def signature_of(subject: Any) -> str:
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(subject).parameters.values()]
    text = str(inspect.Signature([each for each in bare if each.name != "self"]))
    return re.sub(r"<class '.*?(\w+)'>", r"\1", text).replace("'", '"')


def entry(name: str, arguments: dict[str, str]) -> list[str]:
    subject = getattr(frugal_opt, name)
    call = textwrap.fill(name + signature_of(subject).replace(ADAMW, "<AdamW's>"), 110, subsequent_indent="    ")
    sections = sections_of(subject)
    outcomes = (f"**{key}:** {' '.join(sections[key].split())}" for key in ("Returns", "Raises") if key in sections)
    listed = "\n".join(
        f"- `{key}`: {' '.join(text.split())}" for key, text in arguments.items() if text != ANY_OPTIMIZER
    )
    return [f"### {name}", f"```text\n{call}\n```", sections[""].replace(DECOUPLED, "").strip(), listed, *outcomes]


def class_entry(name: str) -> list[str]:
    """With only what the class adds to the shared meanings, which the page lists once."""
    own = {
        key: text.removeprefix(MEANINGS.get(key, "")) for key, text in arguments_of(getattr(frugal_opt, name)).items()
    }
    return entry(name, {key: text for key, text in own.items() if text})


def members_of(cls: type) -> str:
    rows = {}
    for name, member in vars(cls).items():
        if not name.startswith("_") and member.__doc__:
            call = "" if isinstance(member, property) else signature_of(member)
            arguments = (f"`{argument}`: {text}" for argument, text in arguments_of(member).items())
            rows[f"`{name}{call}`"] = " ".join([sections_of(member)[""], *arguments])
    return table("Member", rows)


def page() -> str:
    names = dict.fromkeys([*FIRST, *sorted(frugal_opt.__all__, key=str.lower)])
    classes, functions = [name for name in names if name[0].isupper()], [name for name in names if name[0].islower()]
    common = {f"`{name}={value!r}`".replace("'", '"'): MEANINGS[name] for name, value in COMMON.items()}
    parts = [
        "# API reference",
        "<!-- Made from the docstrings by `python docs/make_api.py`. Edit those, and not this page. -->",
        sections_of(frugal_opt)[""],
        "- **Optimizers:** " + ", ".join(f"[`{name}`](#{anchor_of(name)})" for name in classes) + "\n"
        "- **Their options:** [of the methods](#options-of-the-methods), [of every class](#options-of-every-class)\n"
        "- **Functions:** " + ", ".join(f"[`{name}`](#{anchor_of(name)})" for name in functions),
        "## Optimizers",
        f"`<AdamW's>` stands for `{ADAMW}`. Below a class stands only what it adds to the options' shared meanings.",
        *(part for name in classes for part in class_entry(name)),
        "## Options of the methods",
        "A class takes those that its signature names, with the defaults shown there.",
        table("Option", {f"`{name}`": text for name, text in MEANINGS.items() if name not in COMMON}),
        "## Options of every class",
        "These are the keywords behind `**common`.",
        table("Option", common),
        "## Members of every class",
        "The rest are those of `torch.optim.Optimizer`.",
        members_of(frugal_opt.PartitionedOptimizer),
        "## Functions",
        "An `optimizer` is one of frugal_opt's, unless its entry says otherwise.",
        *(part for name in functions for part in entry(name, arguments_of(getattr(frugal_opt, name)))),
        "## The handle",
        sections_of(BackwardHandle)[""],
        members_of(BackwardHandle),
    ]
    text = "\n\n".join(part.strip() for part in parts if part) + "\n"
    return re.sub(r"(?<=[Ss]ee\s)docs/(?P<page>[\w-]+\.md)(?:#(?P<anchor>[\w-]+))?", link, text)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
