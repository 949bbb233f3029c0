"""mp and ep on blocks other than Llama's, against plain transformers."""

from functools import cache

import pytest

from scripts.tiny_models import published_model
from tests.parity.harness import assert_same_steps, on_same_ranks, parity_config, record_steps, reference, scratch

# Five groups of heads, which two and three ranks share unevenly.
_DELTA_NET = {"linear_num_key_heads": 5, "linear_num_value_heads": 10, "linear_key_head_dim": 6}
_MAMBA = {"n_groups": 5, "use_bias": True}
FAMILIES = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "conv_bias": True},
    "nemotron_h": _MAMBA | {"mamba_num_heads": 10, "layers_block_type": ["linear_attention", "mlp", "full_attention"]},
}


@cache
def folder(family):
    published_model(family, **FAMILIES[family]).save_pretrained(scratch() / f"split_{family}")
    return scratch() / f"split_{family}"


def assert_all_match(cases):
    configs = [parity_config(folder(family), layout, steps=1) for family, layout in cases]
    for (family, layout), ranks in zip(cases, on_same_ranks(configs, record_steps), strict=True):
        try:
            assert_same_steps(ranks, reference(folder(family), 4, 1))
        except AssertionError as error:
            pytest.fail(f"{family} at {layout}: {error}")


def test_mixers():
    assert_all_match([(family, f"mp=2 sequence_parallel={on}") for family in FAMILIES for on in (False, True)])
