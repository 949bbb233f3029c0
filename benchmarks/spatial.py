"""What split convolutions save and cost: the U-Net of examples/unet on images of 256 x 2,046, over one rank.

    python -m benchmarks.spatial

Activation memory is measured as in `splitting`. Work is the processor time of a step, summed over the ranks, with
gloo's own.
"""

import time
from statistics import median

from benchmarks.splitting import activation_bytes, on_rank
from launcher.cluster import run_ranks
from launcher.config import compose
from launcher.training.trainer import Trainer

UNET = (
    "model._target_=examples.unet.unet.UNet model.args={channels:16,depth:2} model.plan.styles={.:spatial} "
    "model.input_shape=[1,256,2046] data._target_=examples.unet.unet.Discs data.args={height:256,width:2046} "
    "train.global_batch=1 cluster.device=cpu cluster.backend=gloo"
)


def work_and_memory(trainer: Trainer) -> tuple[float, int]:
    import torch

    torch.set_num_threads(1)
    seconds = []
    for _ in range(4):
        started = time.process_time()
        trainer.train_step()
        seconds.append(time.process_time() - started)
    return median(seconds[1:]), activation_bytes(trainer)


def main() -> None:
    from benchmarks import spatial  # Ranks find functions by module, and do not run this one as a script.

    found = {}
    for ranks in (1, 4):
        config = compose([*UNET.split(), f"parallel.sep={ranks}"])
        seconds, sizes = zip(
            *run_ranks(on_rank, config, spatial.work_and_memory, ranks=ranks, timeout=900), strict=True
        )
        work, size = found[ranks] = sum(seconds), max(sizes)
        print(
            f"sep={ranks}  activations of the fullest rank {size / 2**20:6.1f} MiB, {size / found[1][1]:.2f}"
            f"   work {work:5.2f} s, {work / found[1][0]:.2f}"
        )


if __name__ == "__main__":
    main()
