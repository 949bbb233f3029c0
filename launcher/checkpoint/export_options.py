"""What the user may choose about an export."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportOptions:
    dtype: str | None = None
    tokenizer: str | None = None
    source: str | None = None
    """Where the model that the run started from is now."""
    check: bool = True
    most_memory: int | None = None
    """The most that the check may take, if the user has named a limit."""
