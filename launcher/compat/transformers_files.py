"""The names outside transformers' public API that read and write a model's files: weights and chat templates.

Tried on transformers 5.24.1 and 5.27.1.
"""

from collections.abc import Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping as get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter as WeightConverter
from transformers.core_model_loading import WeightRenaming as WeightRenaming
from transformers.core_model_loading import dot_natural_key as dot_natural_key
from transformers.core_model_loading import rename_source_key as rename_source_key
from transformers.core_model_loading import revert_weight_conversion as revert_weight_conversion
from transformers.initialization import no_init_weights as no_init_weights
from transformers.utils.chat_template_utils import render_jinja_template as render_jinja_template


def keys_ignored_on_load(model: Any) -> Iterable[str]:
    """Regular expressions for the saved tensors that `from_pretrained` skips without a warning."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def dequantize_mxfp4(blocks: Any, scales: Any, dtype: Any) -> Any:
    # Imported here, since only MXFP4 weights need this module and the quantisation code that it loads.
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks, scales, dtype=dtype)
