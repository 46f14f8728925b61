"""The settings that bench/accuracy/search.py chose on validation data. It rewrites this file."""

from typing import Any

SEARCHED: dict[tuple[str, str], dict[str, Any]] = {}
