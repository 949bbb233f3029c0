"""How torch's caching allocator serves GPU ranks."""

import os

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SETTING = "expandable_segments:True"


def allocator_variables() -> dict[str, str]:
    """Microbatches and experts' tokens come in ever new sizes, which would cut fixed segments to pieces.

    torch may read the variable as it is imported. The user's settings are kept, also one that turns this off.
    """
    name = next((name for name in _VARIABLES if os.environ.get(name)), _VARIABLES[-1])
    settings = os.environ.get(name, "")
    if "expandable_segments" in settings or "backend" in settings:
        return {}
    return {name: f"{settings},{_SETTING}" if settings else _SETTING}
