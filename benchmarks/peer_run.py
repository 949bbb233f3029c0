"""A peer's whole training script: `torchrun -m benchmarks.peer_run CASE PEER MODEL BATCHES RECOMPUTE SEED`."""

import json
import os
import resource
import sys

import torch
import torch.distributed as dist

from benchmarks import peers


def main(case: str, peer: str, model: str, batches_file: str, recompute: str, seed: str) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(int(seed))
    batches = torch.load(batches_file)
    step = peers.CASES[case].peers[peer](peers.Work(model, batches.shape[1], recompute == "True"))
    losses = [step(batch) for batch in batches]
    peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps({"loss": losses[-1], "peak_memory_bytes": peak.item()}), flush=True)
    dist.barrier()
    os._exit(0)  # gloo's threads sometimes abort an orderly exit, and this one is quicker.


if __name__ == "__main__":
    main(*sys.argv[1:])
