"""The embedding's and the head's gradients go straight into the step's sums. The parity tests check their values."""

import pytest
import torch

from launcher.compat.torch import TorchDispatchMode
from launcher.training.vocabulary_gradients import MatrixSum
from tests.parity.harness import assemble, model_folder, on_same_ranks, parity_config, record_steps
from tests.parity.models import VOCAB


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sum_in_runs_equals_the_dense_one_and_leaves_its_neighbours(dtype):
    """7 rows of 6 lie in runs of 3, which start 22 apart."""
    torch.manual_seed(0)
    flat, ids = torch.zeros(61), torch.tensor([6, 0, 4, 6, 2])
    values, left, right = (torch.randn(shape).to(dtype) for shape in ((5, 6), (7, 5), (5, 6)))
    total = MatrixSum(flat, torch.Size([7, 6]), rows_in_run=3, stride=22)
    total.add_rows(ids, values)
    total.add_product(left, right)
    expected = (left @ right).float().index_add(0, ids, values.float())
    torch.testing.assert_close(torch.cat([flat[:18], flat[22:40], flat[44:50]]).view(7, 6), expected)
    assert not torch.cat([flat[18:22], flat[40:44], flat[50:]]).any()


def test_repeated_ids_add_up_to_the_same_bits_on_several_threads():
    torch.manual_seed(0)
    ids, values = torch.randint(3, (4096,)), torch.randn(4096, 128)

    def total():
        matrix = MatrixSum(torch.zeros(3 * 128), torch.Size([3, 128]), rows_in_run=3, stride=3 * 128)
        matrix.add_rows(ids, values)
        return matrix.flat

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        totals = [total() for _ in range(10)]
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(one, totals[0]) for one in totals)


class _NewTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not any(one.alias_info for one in func._schema.returns):
            self.shapes.append(sorted(result.shape))
        return result


def _tables_made(trainer):
    trainer.train_step()
    with _NewTensors() as made:
        trainer.train_step()
    return made.shapes.count([40, VOCAB])


def test_no_tensor_of_the_vocabularys_size_is_made():
    cases = [("llama", "dp=2"), ("llama", "sharding=2"), ("qwen2", "sharding=2 sharding_stage=3"), ("qwen2", "pp=2")]
    configs = [parity_config(model_folder(model), layout) for model, layout in cases]
    assert on_same_ranks(configs, _tables_made) == [(0, 0)] * len(cases)


def _train_only_the_last_word(trainer):
    is_last = (torch.arange(VOCAB, device=trainer.groups.device) == VOCAB - 1)[:, None]
    trainer.job.model.lm_head.weight.register_hook(lambda grad: grad * is_last)


def test_a_hook_on_the_weight_still_sees_its_gradient():
    (ranks,) = on_same_ranks([parity_config(model_folder("llama"), "dp=2")], record_steps, _train_only_the_last_word)
    grad = assemble([steps[0][1] for steps in ranks])["model.embed_tokens.weight"]
    assert grad[-1].all() and not grad[:-1].any()
