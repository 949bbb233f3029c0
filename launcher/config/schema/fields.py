"""Fields that carry the limits which `launcher.config` checks their values against."""

from dataclasses import field
from typing import Any


def one_of(default: Any, *others: Any) -> Any:
    """A field that takes `default` or one of `others`."""
    return field(default=default, metadata={"choices": (default, *others)})


def number(
    default: Any,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    limit: int | None = None,
) -> Any:
    """A finite number within bounds. Where the default is `auto` or null, that is allowed too.

    `limit` is a bound that only a slip would pass. No other message names it.
    """
    return field(default=default, metadata={"least": least, "above": above, "most": most, "limit": limit})


def switch_or_count(default: bool, *words: str) -> Any:
    """A field that takes true, false, one of `words`, or a whole number from 0 up."""
    return field(default=default, metadata={"words": words})
