"""What only a GPU can show. `make test-gpu` runs these, the most telling first, and needs no network."""

import os
import re
import warnings
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from launcher.attention import kernels
from launcher.checkpoint import newest_checkpoint
from launcher.cluster import run_ranks
from launcher.comm import collectives
from launcher.comm.groups import connect
from launcher.config import compose
from launcher.operators.tape import Tape
from launcher.training.callback import Callback
from launcher.training.loop import train
from launcher.training.recompute import _recomputed
from launcher.verification import verify
from tests.attention.test_fused import assert_matches_plain_attention
from tests.checkpoint.helpers import weights_of
from tests.parity import packed
from tests.parity.harness import (
    AS_HOSTS,
    DEVICE,
    assemble,
    assert_close,
    assert_parity,
    assert_same_steps,
    expand,
    model_folder,
    on_ranks,
    on_same_ranks,
    on_test_device,
    parity_config,
    prepare_rank,
    record_steps,
    reference,
)
from tests.plugins.test_expert import favour_the_first_experts
from tests.training.test_step import HALF_TOLERANCE

needs_a_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="a rehearsal on CPUs")
needs_deepspeed = pytest.mark.skipif(find_spec("deepspeed") is None, reason="DeepSpeed is not installed")


@pytest.fixture
def nccl(monkeypatch):
    """NCCL also where ranks share a GPU."""
    monkeypatch.setenv(AS_HOSTS, "1")


BF16 = HALF_TOLERANCE["bf16"]
TYPES = [(torch.bfloat16, BF16), (torch.float32, 1e-4)]
TWO_RANKS = ["dp=2", "mp=2 sequence_parallel=true train.recompute=selective", "pp=2", "sep=2", "cp=2"]
TWO_RANKS += [f"sharding=2 sharding_stage={stage}" for stage in (1, 2, 3)] + ["sharding=2 offload=true"]


@pytest.mark.parametrize(
    ("starts", "window"), [(None, 70), ([[0, 7, 8, 200], [0]], None), ([[0, 150], [0, 1, 299]], 9)]
)
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
def test_attention_by_document_matches_plain_attention(dtype, tolerance, starts, window):
    """In bf16 that is the variable-length kernel."""
    assert_matches_plain_attention(starts, window, 300, dtype, (64, 64), tolerance)


@pytest.mark.parametrize("mask", ["none", "causal", "window"])
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
def test_the_rings_kernels_match_plain_attention(dtype, tolerance, mask):
    """On slices that span several tiles and fill none, with three query heads to a key head."""
    torch.manual_seed(0)
    query, key, value, grad = (torch.randn(2, heads, 300, 64).to(DEVICE, dtype)[:, :, 99:] for heads in (6, 2, 2, 6))
    seen = query.new_ones(201, 201, dtype=torch.bool)
    seen = {"none": seen, "causal": seen.tril(), "window": seen.tril().triu(-9)}[mask]
    bias = query.new_zeros(seen.shape).masked_fill(~seen, -torch.inf)
    options = (bias if mask == "window" else None, mask == "causal", 0.2)
    output, lse = kernels.forward(query, key, value, *options)
    actual = (output, lse, *kernels.backward(grad, query, key, value, output, lse, *options))

    inputs = [tensor.double().requires_grad_() for tensor in (query, key, value)]
    keys, values = (tensor.repeat_interleave(3, dim=1) for tensor in inputs[1:])
    scores = 0.2 * inputs[0] @ keys.mT + bias
    exact = scores.softmax(dim=-1) @ values
    expected = (exact, scores.logsumexp(dim=-1), *torch.autograd.grad(exact, inputs, grad.double()))
    names = ("output", "lse", "query", "key", "value")
    assert_close(*(dict(zip(names, each, strict=True)) for each in (actual, expected)), "the result", tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", BF16)])
def test_each_axis_matches_one_process_on_packed_rows(nccl, precision, tolerance):
    configs = [packed.packed_config("mistral", f"{layout} train.precision={precision}") for layout in TWO_RANKS]
    # In bf16 the second step starts from weights that rounding has moved.
    steps = slice(2 if precision == "fp32" else 1)
    for ranks in on_same_ranks(configs, packed.record_packed_steps, timeout=240):
        expected = packed.reference(model_folder("mistral"), 4)
        assert_same_steps([rank[steps] for rank in ranks], expected[steps], tolerance)


def test_inductor_compiles_whole_layers_with_their_collectives(nccl):
    layout = "mp=2 sequence_parallel=true train.recompute=selective train.compile=true train.micro_batch=4"
    ranks = on_ranks(packed.packed_config("llama", f"{layout} train.precision=bf16"), packed.record_packed_steps)
    assert_same_steps([rank[:1] for rank in ranks], packed.reference(model_folder("llama"), 4)[:1], BF16)


def _waits_for_the_gpu(trainer):
    trainer.train_step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        trainer.train_step()
        torch.cuda.set_sync_debug_mode("default")
    return [f"{one.filename}:{one.lineno}" for one in caught if "called a synchronizing" in str(one.message)]


@needs_a_gpu
def test_a_step_waits_for_the_gpu_once(nccl):
    """By CUDA's own account."""
    layouts = ["mp=2 sequence_parallel=true", "pp=2", "sharding=2 sharding_stage=3", "cp=2"]
    configs = [packed.packed_config("llama", f"{layout} train.precision=bf16") for layout in layouts]
    for layout, ranks in zip(layouts, on_same_ranks(configs, _waits_for_the_gpu, timeout=240), strict=True):
        assert [len(places) for places in ranks] == [1, 1], (layout, ranks)


@pytest.mark.parametrize(
    ("model", "layout", "batch"),
    [
        ("llama", "pp=2 schedule=1f1b mp=2 sequence_parallel=true", 4),
        ("llama", "pp=2 schedule=dualpipe dp=2", 8),
        ("llama_7_layers", "pp=3 schedule=interleaved", 6),
        ("mistral", "cp=2 sep=2 sharding_stage=3", 4),
        ("qwen3_moe", "ep=2 pp=2 schedule=interleaved", 4),
    ],
)
def test_nccl_runs_every_axis(nccl, model, layout, batch):
    """Unlike gloo's, its sends and receives wait for each other in the order in which they were started."""
    assert_parity(model, layout, batch)


def _sum_in_each_group(placement, config, folder):
    """For each group: the sum of the ranks' numbers, and whether its stream has a high priority."""
    prepare_rank(placement)
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,ENV", NCCL_DEBUG_FILE=f"{folder}/{placement.rank}.log")
    with connect(config, placement, ["mp"]) as groups:
        mine = torch.tensor([1.0 + groups.rank], device=groups.device)
        return [
            (
                collectives.all_reduce(mine, group).item(),
                group._get_backend(groups.device).options.is_high_priority_stream,
            )
            for group in (groups.world, groups["mp"])
        ]


@needs_a_gpu
def test_nccl_gives_each_group_its_own_settings(nccl, tmp_path):
    """By NCCL's own log. The world's communicator is made first."""
    settings = "nccl.world.max_ctas=3 nccl.mp.max_ctas=2 nccl.mp.algo=Tree nccl.mp.high_priority=true"
    config = on_test_device(compose(expand(f"mp=2 {settings} nccl.default.simple_buffsize=1048576")))
    assert run_ranks(_sum_in_each_group, config, tmp_path, ranks=2, timeout=120) == [[(3, False), (3, True)]] * 2
    log = (tmp_path / "0.log").read_text()
    seen = re.findall(r"(?:Max CTAs set|NCCL_ALGO set by environment) to (\S+)", log)
    assert list(dict.fromkeys(seen)) == ["3", "2", "allreduce:Tree"]
    assert "NCCL_BUFFSIZE set by environment to 1048576" in log


def test_a_bf16_grouped_matmul_gives_an_expert_with_no_tokens_no_gradient():
    config = parity_config(model_folder("mixtral", favour_the_first_experts), "ep=2 train.precision=bf16", steps=1)
    grads = assemble([steps[0][1] for steps in on_ranks(config, record_steps)])
    used = [grad.flatten(1).any(dim=1).tolist() for name, grad in grads.items() if ".experts." in name]
    assert used == [[True, True, False, False, False]] * 8


def test_a_layer_called_by_keyword_recomputes_the_same_dropout():
    ones = torch.ones(1000, device=DEVICE, requires_grad=True)
    task = SimpleNamespace(batch=SimpleNamespace(real=ones > 0))
    output = _recomputed(task, lambda: Tape(False, False), torch.nn.Dropout(), input=ones)
    output.sum().backward()
    assert torch.equal(ones.grad, output)


class StopAfterTwo(Callback):
    def on_step(self, trainer, metrics):
        trainer.stopping = trainer.step % 2 == 0


def _train(placement, config):
    prepare_rank(placement)
    return train(config, placement, [StopAfterTwo()])


def test_background_saves_resume_on_other_layouts(nccl, tmp_path):
    """Whole runs, so the meter's CUDA events and the pinned copies of offload and of saves are in it too."""
    path, every_step = model_folder("llama"), "checkpoint.every=1 checkpoint.background=true profile.every=1"
    for layout in ("sharding=2 sharding_stage=3", "pp=2 offload=true"):
        config = parity_config(path, f"{layout} {every_step} run.dir={tmp_path}", steps=4, optim="adamw")
        metrics = run_ranks(_train, on_test_device(config), ranks=2, timeout=120)[0]
    assert metrics["step"] == 4 and metrics["communication_seconds"] + metrics["bubble_seconds"] > 0
    expected = reference(path, 4, 4, optim="adamw")[-1].weights
    assert_close(weights_of(newest_checkpoint(tmp_path).path), expected, "the value")


def test_verify_passes_a_right_layout():
    layout = f"model=tiny_moe data.seq_len=24 data.pack=true cp=2 ep=2 cluster.device={DEVICE} cluster.backend=gloo"
    verdict = verify(compose(expand(layout)), steps=2)
    assert verdict.ok, verdict.failures[:3]


def choose_every_expert(model):
    """Or rounding would move some tokens to other experts."""
    model.config.num_experts_per_tok = model.config.num_local_experts


@pytest.mark.parametrize(
    ("model", "layout", "change"),
    [
        ("mixtral", "ep=2", choose_every_expert),
        ("gemma2", "sharding=2 sharding_stage=3 train.recompute=true", None),
        pytest.param("llama", "engine=deepspeed sharding=2 sharding_stage=2", None, marks=needs_deepspeed),
    ],
)
def test_bf16_with_grouped_matmuls_a_softcap_and_deepspeed(model, layout, change):
    assert_parity(model, f"{layout} train.precision=bf16", steps=1, tolerance=BF16, change=change)
