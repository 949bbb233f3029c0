"""What a plugin's `apply` may use on the ranks."""

from launcher.attention import fused, kernels
from launcher.attention.blocks import Block, visible_blocks
from launcher.attention.documents import Documents, Starts
from launcher.comm import collectives, regions, scratch
from launcher.comm.device import device_type
from launcher.comm.groups import Groups
from launcher.models.arguments import by_key, with_value
from launcher.models.attention import Attend, follow_queries, wrap_attention
from launcher.models.experts import by_grouped_matmuls, runs_grouped
from launcher.models.heads import keep_heads
from launcher.models.hooks import map_input, map_output
from launcher.models.stand_ins import SkippedLayer, first_tensor, put_modules, replacing
from launcher.objectives.outputs import Vocabulary
from launcher.operators.opaque import opaque
from launcher.operators.tape import choice, costly
from launcher.optim.optimizer import RankOptimizer
from launcher.training.batch import Batch
from launcher.training.engine import Deferred, Engine, GradientSync
from launcher.training.layers import for_any_count, is_plain_lookup, with_gradient
from launcher.training.linear import Linear, Pending, gradient_factors, product
from launcher.training.recompute import first_choice
from launcher.training.task import Reached, Task, run_until_reached

__all__ = [
    "Attend",
    "Batch",
    "Block",
    "Deferred",
    "Documents",
    "Engine",
    "GradientSync",
    "Groups",
    "Linear",
    "Pending",
    "RankOptimizer",
    "Reached",
    "SkippedLayer",
    "Starts",
    "Task",
    "Vocabulary",
    "by_grouped_matmuls",
    "by_key",
    "choice",
    "collectives",
    "costly",
    "device_type",
    "first_choice",
    "first_tensor",
    "follow_queries",
    "for_any_count",
    "fused",
    "gradient_factors",
    "is_plain_lookup",
    "keep_heads",
    "kernels",
    "map_input",
    "map_output",
    "opaque",
    "product",
    "put_modules",
    "regions",
    "replacing",
    "run_until_reached",
    "runs_grouped",
    "scratch",
    "visible_blocks",
    "with_gradient",
    "with_value",
    "wrap_attention",
]
