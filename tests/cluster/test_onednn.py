import json
import os
import subprocess
import sys

import pytest
import torch

from launcher.cluster import run_ranks
from launcher.compat import onednn

pytestmark = pytest.mark.skipif(not onednn.is_available(), reason="torch is built without oneDNN")

ROWS, INNER, COLUMNS = 300, 401, 333


def matrix(rows, columns, layout="dense", dtype=torch.float32):
    values = torch.randn(rows, columns, dtype=dtype)
    return {
        "dense": values,
        "transposed": values.T.contiguous().T,
        "slice": torch.cat([values, values], dim=1)[:, 3 : 3 + columns],
        "offset": torch.cat([values, values])[5 : 5 + rows],
        "expanded": values[:1].expand(rows, columns),
        "negated": torch._neg_view(values),
    }[layout]


def calls_to_onednn(function):
    with torch.profiler.profile() as profile:
        function()
    return sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events())


def assert_like_fp64(function, *tensors, **keywords):
    found, wanted = function(*tensors, **keywords), function(*(one.double() for one in tensors), **keywords)
    assert found.dtype == tensors[0].dtype and found.is_contiguous()
    assert (found - wanted).abs().max() < 3e-6 * wanted.abs().max()


def test_products_of_any_strides_are_those_of_fp64():
    def check(placement):
        onednn.take_over_matmuls()
        torch.manual_seed(0)  # Two expanded matrices give multiples of one sum, which must not be near zero.
        layouts = ("dense", "transposed", "slice", "offset", "expanded", "negated")
        for left in (matrix(ROWS, INNER, layout) for layout in layouts):
            for right in (matrix(INNER, COLUMNS, layout) for layout in layouts):
                assert_like_fp64(torch.mm, left, right)
                for bias in (torch.randn(2 * COLUMNS)[::2], torch.randn(1), torch.randn(ROWS, COLUMNS)):
                    assert_like_fp64(torch.addmm, bias, left, right)
                assert_like_fp64(torch.addmm, torch.randn(COLUMNS), left, right, alpha=2, beta=0.5)
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            matrix(ROWS, INNER) @ matrix(INNER + 1, COLUMNS)
        with pytest.raises(RuntimeError, match="same dtype"):
            matrix(ROWS, INNER) @ matrix(INNER, COLUMNS, dtype=torch.float64)

    run_ranks(check, ranks=1, timeout=100)


def test_a_large_linear_layer_takes_onednn_in_both_passes_and_a_small_one_does_not():
    def count(placement):
        onednn.take_over_matmuls()
        layer, hidden = torch.nn.Linear(INNER, COLUMNS), torch.randn(1, ROWS, INNER, requires_grad=True)
        large = calls_to_onednn(lambda: layer(hidden).square().sum().backward())
        small = calls_to_onednn(lambda: layer(hidden[:, :8]).square().sum().backward())
        return large, small

    assert run_ranks(count, ranks=1, timeout=100) == [(3, 0)]


@pytest.mark.skipif(not onednn.is_faster(), reason="this machine keeps MKL")
def test_a_launch_takes_onednn_unless_mkl_is_asked_for_and_trains_alike(tmp_path):
    def train(name, **variables):
        words = "model.config.hidden_size=384 model.config.intermediate_size=768 data.seq_len=256 train.steps=2"
        command = [sys.executable, "-m", "launcher", *words.split(), "cluster.device=cpu", f"run.dir={tmp_path / name}"]
        subprocess.run(command, env=os.environ | {"ONEDNN_VERBOSE": "1"} | variables, check=True, timeout=200)
        steps = map(json.loads, (tmp_path / name / "metrics.jsonl").read_text().splitlines())
        logs = "".join(path.read_text() for path in (tmp_path / name / "logs").rglob("*.log"))
        return [step[key] for step in steps for key in ("loss", "grad_norm")], ",primitive,exec," in logs

    (figures, took_it), (on_mkl, took_it_anyway) = train("a"), train("b", MKL_CBWR="AUTO")
    assert took_it and not took_it_anyway
    assert figures == pytest.approx(on_mkl, rel=1e-4)
