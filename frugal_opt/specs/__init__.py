"""Plain types that every layer shares."""

from typing import Any

Group = dict[str, Any]  # one of torch's parameter groups
