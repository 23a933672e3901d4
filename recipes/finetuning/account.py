"""Keeps account of what a file holds and the model does not get, so that nothing is left out unasked."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from common.errors import InputError

LONGEST_TEXT = 1_000_000  # characters. A tokenizer needs over 100 bytes for each, even for those that it cuts off.
_ABOUT_THE_ROW = re.compile(
    r"(.*[_.-])?(id|uu?id|idx|index|hash|source|origin|url|file|dataset|subset|split|licen[cs]e|author|annotator|model"
    r"|generator|name|score|rating|quality|difficulty|level|category|categorie|topic|domain|tag|type|lang|language"
    r"|book|journal|publisher|collection|corpus|genre|repo|path"
    r"|version|status|date|time|timestamp|created|(created|updated)_at|(finish|stop)_reason|meta|metadata|tool_choice)s?"
)
_LONGEST_REMARK = 200  # a longer `source` is a passage, and not the name of one
_MEDIA_FILE = re.compile(r"\.(jpe?g|png|webp|gif|wav|flac|mp[34])$", re.IGNORECASE)
SENTENCE = re.compile(r"\s\S+\s+\S|[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]{6}")  # some scripts have no spaces
_NO_TEXT = re.compile(r"\s*(true|false|nan|[-+]?\d[\d.,]*(e[-+]?\d+)?)?\s*", re.IGNORECASE)


def field_name(name: Any) -> str:
    return "_".join(str(name).casefold().split())


def fields_of(record: Mapping[Any, Any]) -> dict[str, Any]:
    """By their names in lower case, without those that are null or NaN."""
    fields: dict[str, Any] = {}
    for name, value in ((field_name(name), each) for name, each in record.items() if each is not None and each == each):
        fields[f"{name}.2" if name in fields else name] = value
    return fields


def texts_in(value: Any) -> Iterator[str]:
    """At any depth. A table's cells spell even numbers as strings."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), Mapping | list):
            waiting += value.values() if isinstance(value, Mapping) else value
        elif isinstance(value, str) and not _NO_TEXT.fullmatch(value):
            yield value.strip()


class Account:
    def __init__(self, ignored: Iterable[str] = (), skips_invalid: bool = False) -> None:
        self._ignored, self._skips_invalid = set(map(field_name, ignored)), skips_invalid
        self._passed_over: dict[str, None] = {}
        self._notes: dict[str, list[str]] = {}

    def ignores(self, name: str) -> bool:
        return not self._ignored.isdisjoint(("*", name))

    def fields(self, record: Mapping[Any, Any]) -> dict[str, Any]:
        """Without those that the user has named."""
        fields = fields_of(record)
        self._passed_over |= dict.fromkeys(name for name in fields if name in self._ignored)
        return {name: value for name, value in fields.items() if name not in self._ignored}

    def unread(self, fields: dict[str, Any], is_spare: Callable[[str], bool] = lambda text: False) -> dict[str, Any]:
        """Those of `fields` that hold a text to learn. The others are passed over."""

        def holds_text(name: str) -> bool:
            texts = (text for text in texts_in(fields[name]) if not is_spare(text))
            if _ABOUT_THE_ROW.fullmatch(name):
                return any((SENTENCE if len(text) > _LONGEST_REMARK else _MEDIA_FILE).search(text) for text in texts)
            return any(texts)

        kept = {name: fields[name] for name in fields if not self.ignores(name) and holds_text(name)}
        self._passed_over |= dict.fromkeys(name for name in fields if name not in kept)
        return kept

    def close(self, fields: dict[str, Any], place: str, remedy: str, **options: Any) -> None:
        """Raises if one of the `fields`, which nothing has read, holds a text to learn."""
        if names := list(self.unread(fields, **options))[:20]:
            problem = f"{place} has text in {', '.join(map(repr, names))}, which the model would never see"
            raise InputError(f"{problem}. {remedy}, or pass over it with --ignore-fields {shlex.join(names)}.")

    def each(self, read: Callable[[Any], Any], rows: Iterable[Any]) -> list[Any]:
        """What `read` makes of each row, but for those that it refuses and the user has asked to skip."""
        results = []
        for row in rows:
            try:
                results.append(read(row))
            except InputError as error:
                self.refuse(error)
        return results

    def refuse(self, error: InputError) -> None:
        if not self._skips_invalid:
            raise InputError(f"{error} To leave out every such row, add --skip-invalid.") from error
        self.note("are invalid, and are left out", str(error).removesuffix("."))

    def note(self, fact: str, place: str) -> None:
        self._notes.setdefault(fact, []).append(place)

    def report(self) -> None:
        if names := [repr(name) for name in self._passed_over]:
            print(f"Fields passed over: {', '.join(names[:50])}{' and more' * (len(names) > 50)}")
        for fact, places in self._notes.items():
            print(f"Note: {len(places):,} of the rows {fact}. The first is {places[0]}.")
