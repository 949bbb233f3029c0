"""mp and ep on blocks other than Llama's, against plain transformers."""

import pytest

from tests.parity.current import CURRENT
from tests.parity.harness import assert_same_steps, model_folder, on_same_ranks, parity_config, record_steps, reference

# Their layers hand on more than one hidden state, or number the tokens themselves.
NEED_WHOLE_SEQUENCES = {"gemma4", "gemma4_moe", "deepseek_v4", "glm_moe_dsa"}
WITH_EXPERTS = [name for name, (_, values) in CURRENT.items() if any("experts" in key for key in values)]


def assert_all_match(cases):
    """Each case is a model and a layout, and all take equally many ranks."""
    configs = [parity_config(model_folder(model), layout, steps=1) for model, layout in cases]
    faults = []
    for (model, layout), ranks in zip(cases, on_same_ranks(configs, record_steps), strict=True):
        try:
            assert_same_steps(ranks, reference(model_folder(model), 4, 1))
        except AssertionError as error:
            faults.append(f"{model} at {layout}: {error}")
    assert not faults, "\n".join(faults)


@pytest.mark.slow
def test_each_family_on_three_ranks_that_share_nothing_evenly():
    assert_all_match([(model, "mp=3") for model in CURRENT])


@pytest.mark.slow
def test_each_family_by_sequence():
    layout = "mp=2 sequence_parallel=true train.recompute=selective"
    assert_all_match([(model, layout) for model in CURRENT if model not in NEED_WHOLE_SEQUENCES])


@pytest.mark.slow
def test_each_family_with_its_experts_spread():
    assert_all_match([(model, layout) for model in WITH_EXPERTS for layout in ("mp=2 ep=2", "sharding=2 ep=2")])
