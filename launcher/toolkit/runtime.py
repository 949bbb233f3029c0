"""What a plugin's `apply` may use on the ranks."""

from launcher.attention import fused, sinks
from launcher.attention.blocks import Block, visible_blocks
from launcher.attention.documents import Documents, Starts, with_chunks
from launcher.attention.dropout import AttentionDropout
from launcher.comm import collectives, regions, scratch
from launcher.comm.device import device_type
from launcher.comm.groups import Groups
from launcher.models.analysis.attention_kinds import AttentionKind
from launcher.models.arguments import by_key, call_with, value_at, with_value
from launcher.models.attention import Attend, follow_queries, scale_of, wrap_attention
from launcher.models.experts import by_grouped_matmuls, runs_grouped
from launcher.models.heads import keep_groups, keep_heads, keep_share
from launcher.models.hooks import map_input, map_output
from launcher.models.patterns import matching
from launcher.models.split_norms import split_norm
from launcher.models.stand_ins import Reached, SkippedLayer, Zeros, put_modules, replacing
from launcher.objectives.outputs import Vocabulary
from launcher.operators.opaque import opaque
from launcher.operators.tape import Tape, choice, costly
from launcher.optim.optimizer import RankOptimizer
from launcher.training.batch import Batch
from launcher.training.engine import Deferred, Engine, GradientSync
from launcher.training.layers import for_any_count, is_plain_lookup, with_gradient
from launcher.training.linear import Linear, Pending, gradient_factors, product
from launcher.training.recompute import first_choice, recomputed
from launcher.training.task import Task, run_until_reached
from launcher.training.vocabulary_gradients import MatrixSum

__all__ = [
    "Attend",
    "AttentionDropout",
    "AttentionKind",
    "Batch",
    "Block",
    "Deferred",
    "Documents",
    "Engine",
    "GradientSync",
    "Groups",
    "Linear",
    "MatrixSum",
    "Pending",
    "RankOptimizer",
    "Reached",
    "SkippedLayer",
    "Starts",
    "Tape",
    "Task",
    "Vocabulary",
    "Zeros",
    "by_grouped_matmuls",
    "by_key",
    "call_with",
    "choice",
    "collectives",
    "costly",
    "device_type",
    "first_choice",
    "follow_queries",
    "for_any_count",
    "fused",
    "gradient_factors",
    "is_plain_lookup",
    "keep_groups",
    "keep_heads",
    "keep_share",
    "map_input",
    "map_output",
    "matching",
    "opaque",
    "product",
    "put_modules",
    "recomputed",
    "regions",
    "replacing",
    "run_until_reached",
    "runs_grouped",
    "scale_of",
    "scratch",
    "sinks",
    "split_norm",
    "value_at",
    "visible_blocks",
    "with_chunks",
    "with_gradient",
    "with_value",
    "wrap_attention",
]
