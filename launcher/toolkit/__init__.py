"""What a plugin's cuts, checks and costs may use, beside the names of `launcher`. Nothing here needs torch.

The built-in plugins use nothing else, and `launcher.toolkit.runtime` on the ranks.
"""

from launcher.config.keys import choose_from
from launcher.errors import RequestError, RunError
from launcher.planning.case import Case
from launcher.planning.costs import (
    FP32,
    Activations,
    Costs,
    InFlight,
    Moment,
    RankLoad,
    ScheduleCosts,
    Sizes,
    StateCosts,
    Transfer,
    UnitSizes,
)
from launcher.plugin import Options, Overrides, lay_out
from launcher.shards import ShardedTensor, even_ranges
from launcher.shards.custody import Custody, PlainCustody
from launcher.shards.heads import Section, partition_heads, partition_section, share_of_sections
from launcher.shards.layout import DataGroups, RankLayout, compute_dtype, microbatch_count
from launcher.shards.model_plan import (
    FIRST,
    Carried,
    Cut,
    Mixer,
    ModelPlan,
    Region,
    is_in_layers,
    is_inside,
    parents,
    stays_fp32,
)
from launcher.topology import Degrees
from launcher.topology.traffic import shares_memory

__all__ = [
    "FIRST",
    "FP32",
    "Activations",
    "Carried",
    "Case",
    "Costs",
    "Custody",
    "Cut",
    "DataGroups",
    "Degrees",
    "InFlight",
    "Mixer",
    "ModelPlan",
    "Moment",
    "Options",
    "Overrides",
    "PlainCustody",
    "RankLayout",
    "RankLoad",
    "Region",
    "RequestError",
    "RunError",
    "ScheduleCosts",
    "Section",
    "ShardedTensor",
    "Sizes",
    "StateCosts",
    "Transfer",
    "UnitSizes",
    "choose_from",
    "compute_dtype",
    "even_ranges",
    "is_in_layers",
    "is_inside",
    "lay_out",
    "microbatch_count",
    "parents",
    "partition_heads",
    "partition_section",
    "share_of_sections",
    "shares_memory",
    "stays_fp32",
]
