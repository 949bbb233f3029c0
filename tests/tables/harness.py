"""Requests for the model of `plain`."""

from launcher.config import compose
from tests.parity.harness import expand
from tests.tables import plain

ANY_IDS = "model.args.capacity=200 data.args.large=true plugins.table.any_ids=[single,bag,ragged,tiny]"
EVICTING = " ".join(
    f"plugins.table.{setting}"
    for setting in ("admit_after=2", "evict_every=2", "decay=0.75", "click_weight=3", "min_score=2", "max_age=1")
)


def words(more="", tables="tables.*"):
    return expand(
        f"model=hf model._target_=tests.tables.plain.Clicks model.plan.styles={{{tables}:table}} "
        "data._target_=tests.tables.plain.rows data.shuffle=false "
        "loss._target_=torch.nn.BCEWithLogitsLoss loss.args.reduction=sum "
        f"train.global_batch={plain.BATCH} train.micro_batch=2 train.steps={plain.STEPS} train.clip_norm={plain.CLIP} "
        f"optim.lr={plain.LR} optim.eps={plain.EPS} optim.groups=[{{match:[tables],lr_scale:{plain.TABLE_SCALE}}}] "
        f"cluster.device=cpu cluster.backend=gloo cluster.timeout=120 {more}"
    )


def config_for(more=""):
    return compose(words(more))
