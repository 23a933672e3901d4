"""All that defines a run. It is the content of settings.json."""

from dataclasses import dataclass
from typing import Any

from common.run_folder import SETTINGS_VERSION, RunFolder

from .settings import Settings


@dataclass(frozen=True)
class RunPlan:
    settings: Settings
    model_config: dict[str, Any]
    versions: dict[str, str]
    # The cache entry and the digest of its tokens, once the text is tokenized.
    tokens: dict[str, str] | None = None
    format_version: int = SETTINGS_VERSION

    @classmethod
    def read(cls, run: RunFolder) -> "RunPlan":
        with run.stored_settings() as stored:
            rest = (stored[name] for name in ("model_config", "versions", "tokens", "format_version"))
            return cls(Settings(**stored["settings"]), *rest)
