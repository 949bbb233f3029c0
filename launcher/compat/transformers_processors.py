"""What transformers' processors need in order to load without torchvision.

Tried on transformers 5.27.1.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import ProcessorMixin
from transformers.utils import is_torchvision_available

from launcher.compat.patching import patched


class _NoVideoProcessor(dict[str, Any]):
    """A dict, since a processor logs its parts as JSON."""

    model_input_names: tuple[str, ...] = ()


@contextmanager
def without_videos() -> Iterator[dict[str, Any]]:
    """Gives options for `AutoProcessor.from_pretrained`. A processor's part for videos would need torchvision."""
    if is_torchvision_available():
        yield {}
        return
    own_check = ProcessorMixin.check_argument_for_proper_class

    def check(processor: Any, name: str, argument: Any) -> Any:
        return None if isinstance(argument, _NoVideoProcessor) else own_check(processor, name, argument)

    with patched(ProcessorMixin, "check_argument_for_proper_class", check):
        yield {"video_processor": _NoVideoProcessor()}
