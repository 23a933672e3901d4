"""All that defines a run. It is the content of settings.json."""

from dataclasses import dataclass
from typing import Any

from common.run_folder import RunFolder

from .settings import Settings


@dataclass(frozen=True)
class RunPlan:
    settings: Settings
    model_config: dict[str, Any]
    versions: dict[str, str]
    # The cache entry and the digest of its tokens, once the text is tokenized.
    tokens: dict[str, str] | None = None

    @classmethod
    def read(cls, run: RunFolder) -> "RunPlan":
        with run.stored_settings() as stored:
            return cls(Settings(**stored["settings"]), stored["model_config"], stored["versions"], stored["tokens"])
