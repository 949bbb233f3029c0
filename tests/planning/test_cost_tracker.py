import pytest
import torch

from launcher.planning.cost_tracker import CostTracker


def test_an_activation_counts_where_a_dropped_weight_was():
    """A storage is known by its address, which the allocator hands out again."""
    tracker, shape, count = CostTracker(), torch.Size([4]), 200
    weight = tracker.weight(shape, torch.float32)
    dropped = [tracker.weight(shape, torch.float32) for _ in range(count)]
    del dropped
    with tracker:
        kept = [weight * 2 for _ in range(count)]
        tracker.note_kept()
    assert tracker.costs["setup"].kept_bytes == sum(tensor.nbytes for tensor in kept) == count * 16


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_of_the_tensors_made_during_a_pass_only_activations_count():
    tracker = CostTracker()
    with tracker:
        weight = tracker.weight(torch.Size([2]), torch.float32)
        activation = tracker.activation((100,), torch.float32)
        tracker.note_kept()
    cost = tracker.costs["setup"]
    assert cost.kept_bytes == cost.peak_bytes == activation.nbytes
    del weight, activation
