import pytest

from launcher.config import compose
from launcher.planning import short_mixers
from launcher.planning.microbatch import trace_microbatch
from launcher.planning.model import Model
from launcher.topology import resolve_degrees
from tests.parity.harness import expand, model_folder


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["mp=2", "sep=2 train.recompute=true", "train.recompute=selective"])
def test_a_mixers_first_tokens_give_the_costs_of_the_whole_row(layout, monkeypatch):
    config = compose(expand(f"model=hf model.path={model_folder('qwen3_5')} data.seq_len=1024 {layout}"))
    model, degrees = Model(config), resolve_degrees(config.parallel, 2)
    short = trace_microbatch(model.blueprint, {0}, config, degrees, "cuda")[0]
    monkeypatch.setattr(short_mixers, "_TOKENS", 1024)
    whole = trace_microbatch(model.blueprint, {0}, config, degrees, "cuda")[0]
    assert short.operators < 0.6 * whole.operators
    assert short.sent_bytes == whole.sent_bytes
    for figure in ("matmul_flops", "kept_bytes", "peak_bytes", "linear_bytes"):
        assert getattr(short, figure) == pytest.approx(getattr(whole, figure), rel=0.05), figure
