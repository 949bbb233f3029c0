import gc
import time

import pytest
import torch

from launcher.comm import scratch
from launcher.config import compose
from launcher.errors import RequestError
from tests.parity.harness import assert_parity, expand, model_folder, on_ranks, on_same_ranks, parity_config, slow


@pytest.mark.parametrize(
    ("model", "layout", "batch"),
    [
        ("llama", "sharding=3 sharding_stage=1", 6),
        ("gpt2", "sharding=2 sharding_stage=2 dp=2", 8),
        ("llama", "sharding=2 sharding_stage=3 cluster.backend=auto", 4),
        ("qwen2", "sharding=2 sharding_stage=1 dp=2 cluster.backend=auto", 8),
        ("qwen3", "sharding=2 sharding_stage=3 mp=3 sequence_parallel=true", 4),
        ("gemma2", "sharding=2 sharding_stage=3 train.recompute=true offload=true", 4),
        slow("llama", "sharding=2 sharding_stage=3 mp=4", 4),
        slow("granite", "dp=2 sharding=2 sharding_stage=1 order=[sharding,mp,dp]", 8),
    ],
)
def test_matches_one_process(model, layout, batch):
    assert_parity(model, layout, batch)


def test_a_stage_outside_1_to_3_is_refused():
    with pytest.raises(RequestError, match=r"parallel\.sharding_stage"):
        compose(["parallel.sharding_stage=4"])


def _live_bytes():
    time.sleep(0.05)  # gloo's thread lets go of a finished collective's tensors a moment after the wait for it ends.
    storages = {}
    for tensor in gc.get_objects():
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
            # A gradient has no Python object until it is asked for.
            for part in (tensor, tensor.grad if tensor.is_leaf else None):
                if part is not None:
                    storages[part.untyped_storage().data_ptr()] = part.untyped_storage().nbytes()
    return sum(storages.values())


def _copies_held_between_microbatches(trainer):
    """All tensors that the rank holds as a later microbatch starts, in units of its stage's weights."""
    trainer.train_step()
    seen = []
    trainer.job.task.register_forward_pre_hook(lambda *_: seen.append(_live_bytes()))
    trainer.train_step()
    weights = sum(4 * torch.Size(shard.local_shape).numel() for shard in trainer.job.shards.values())
    return max(seen) / weights


@pytest.mark.parametrize(
    "pipeline", [slow(""), "pp=2", slow("pp=2 schedule=interleaved"), slow("pp=2 schedule=zero_bubble")]
)
@pytest.mark.parametrize(("stage", "whole", "halved"), [(1, 2, 3), (2, 1, 4), (3, 0, 4)])
def test_each_stage_saves_what_it_promises(stage, whole, halved, pipeline):
    """Of weights, gradients, master weights and two moments: how many are held whole, and how many halved."""
    # A V also holds the activations of deferred gradients. These must be a small part of what is counted.
    layers, hidden, inner = (32, 192, 256) if "bubble" in pipeline else (16, 64, 1024)
    sizes = f"model.config.num_hidden_layers={layers} model.config.hidden_size={hidden}"
    sizes += f" model.config.intermediate_size={inner}"
    # Without shared memory, whose slots of a fixed size are not small beside this model.
    run = "data.seq_len=2 train.global_batch=8 cluster.device=cpu cluster.backend=gloo"
    run += f" sharding=2 sharding_stage={stage}"
    ranks = on_ranks(compose(expand(f"{sizes} {run} {pipeline}")), _copies_held_between_microbatches)
    promised = whole + halved / 2
    assert all(promised - 0.1 < copies < promised + 0.25 for copies in ranks), ranks


def _types_on_the_device(trainer):
    """Of what the rank computes with and gathers from, and whether any master weight lies in that memory."""
    trainer.train_step()
    held = [tensor for _, tensor in trainer.engine._sync.held]
    memory = {tensor.untyped_storage().data_ptr() for tensor in held}
    masters = [tensor for slot, _, tensor in trainer.state() if slot == "weight"]
    shared = any(master.untyped_storage().data_ptr() in memory for master in masters)
    return {str(tensor.dtype) for tensor in held}, {str(master.dtype) for master in masters}, shared


def test_offload_leaves_no_fp32_weights_on_the_device():
    layouts = ["dp=2", *(f"sharding=2 sharding_stage={stage}" for stage in (1, 2, 3))]
    configs = [parity_config(model_folder("qwen2"), f"{one} offload=true train.precision=bf16") for one in layouts]
    for ranks in on_same_ranks(configs, _types_on_the_device):
        assert list(ranks) == [({"torch.bfloat16"}, {"torch.float32"}, False)] * 2


def _use_every_buffer_again(trainer):
    scratch._SMALLEST_BYTES = 0


@pytest.mark.parametrize("layout", ["sharding_stage=3 mp=2 sequence_parallel=true", slow("sharding_stage=2 dp=2")])
def test_buffers_that_are_used_again_match_one_process(layout):
    """Only large ones are, which no tiny model has."""
    assert_parity("qwen2", f"sharding=2 {layout}", 8, prepare=_use_every_buffer_again)
