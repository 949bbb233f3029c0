"""Groups, Muon and optimizers on whole tensors, on real ranks."""

import pytest
import torch
import transformers

from launcher.checkpoint import open_checkpoint
from launcher.cli.main import main
from launcher.optim import owners
from tests.optim.relay import LR, assert_same_updates, run_relay
from tests.parity.harness import slow

GROUPS = (
    "optim.weight_decay=0.5 optim.decay=matrices "
    "optim.groups=[{match:[lm_head,layers.1.*_proj],lr_scale:0.5},{match:[layers.1,model.norm],lr_scale:2,weight_decay:0.25}]"
)
DEEPSPEED = [
    "engine=deepspeed dp=2",
    "engine=deepspeed sharding=2 sharding_stage=3",
    "engine=deepspeed sharding=2 sharding_stage=2 offload=true",
    "engine=deepspeed mp=2",
]


def by_hand(name, shape):
    """What GROUPS means for a model whose head is tied to its embedding, or is named so."""
    if name in ("model.embed_tokens.weight", "lm_head.weight") or (
        name.startswith("model.layers.1.") and "_proj" in name
    ):
        return {"lr": LR / 2, "weight_decay": 0.5}
    if name.startswith(("model.layers.1.", "model.norm.")):
        return {"lr": LR * 2, "weight_decay": 0.25}
    return {"lr": LR, "weight_decay": 0.5 if len(shape) > 1 else 0.0}


def in_groups(kind, **options):
    def make(shapes, tensor):
        return [
            kind([{"params": [tensor(name)], **by_hand(name, shape)} for name, shape in shapes.items()], LR, **options)
        ]

    return make


def muon(settings):
    def make(shapes, tensor):
        matrices, rest = [], []
        for name, shape in shapes.items():
            if "layers" not in name or len(shape) < 2 or name.endswith("mlp.gate.weight"):
                rest.append({"params": [tensor(name)], **settings(name, shape)})
            else:
                views = [tensor(name, expert) for expert in range(shape[0])] if len(shape) == 3 else [tensor(name)]
                matrices.append({"params": views, **settings(name, shape)})
        return [torch.optim.Muon(matrices, LR, adjust_lr_fn="match_rms_adamw"), torch.optim.AdamW(rest, LR)]

    return make


class Preconditioned(torch.optim.Optimizer):
    """Its state has a list of square factors and a number of each tensor's own, and it counts in its group."""

    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "count": 0})

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for weight in group["params"]:
                state, grad = self.state[weight], weight.grad
                factors = state.setdefault("factors", [torch.eye(size, device=grad.device) for size in grad.shape])
                rows = grad.reshape(len(grad), -1)
                factors[0] += rows @ rows.T
                state["size"] = state.get("size", 0) + grad.norm().item()
                update = (factors[0] @ rows).view_as(grad) / state["size"] + group["weight_decay"] * weight.data
                weight.data.sub_(50 * group["lr"] * update / group["count"])


CASES = {
    "adamw": (GROUPS, in_groups(torch.optim.AdamW)),
    "sgd": (f"optim=sgd optim.momentum=0.9 {GROUPS}", in_groups(torch.optim.SGD, momentum=0.9)),
    "muon": (f"optim=muon {GROUPS}", muon(by_hand)),
    "plain muon": ("optim=muon", muon(lambda *_: {})),
    "nadam": (f"optim._target_=torch.optim.NAdam {GROUPS}", in_groups(torch.optim.NAdam)),
    "adafactor": (f"optim._target_=torch.optim.Adafactor {GROUPS}", in_groups(torch.optim.Adafactor)),
    "transformers' adafactor": (
        "optim._target_=transformers.Adafactor optim.args.relative_step=false optim.args.beta1=0.5 "
        f"optim.args.scale_parameter=false {GROUPS}",
        in_groups(transformers.Adafactor, relative_step=False, beta1=0.5, scale_parameter=False),
    ),
}


@pytest.mark.parametrize(
    ("case", "model", "layouts"),
    [
        ("muon", "llama", ["mp=2", "sharding=2 sharding_stage=3", "pp=2", "dp=2 offload=true"]),
        ("plain muon", "qwen2_moe", ["ep=2", "mp=2"]),
        ("adafactor", "llama", ["sharding=2", "pp=2", "mp=2"]),
        slow("nadam", "llama", ["pp=2", "sharding=2", *DEEPSPEED[:2]]),
        slow("adamw", "llama", ["sharding=2", *DEEPSPEED, "pp=2"]),
        slow("sgd", "llama", ["mp=2", DEEPSPEED[0]]),
        slow("muon", "llama", [*DEEPSPEED, "cp=2", "sep=2", "mp=2 sequence_parallel=true"]),
        slow("muon", "llama", ["mp=4", "mp=2 sharding=2", "dp=2 pp=2", "dp=2 sharding=2"]),
        slow(
            "plain muon",
            "mixtral",
            ["ep=2 sharding=4", "ep=2 sharding=2 mp=2", "ep=2 sharding=2 pp=2", "ep=4 sharding=4"],
        ),
        slow("plain muon", "qwen3_moe", ["sharding=2", "engine=deepspeed dp=2"]),
        slow("adafactor", "llama", [*DEEPSPEED[:3], "dp=2 offload=true", "cp=2"]),
        slow("transformers' adafactor", "llama", ["mp=3", "pp=3"]),
    ],
)
def test_a_run_that_changes_its_layout_updates_as_one_process_does(tmp_path, case, model, layouts):
    settings, make = CASES[case]
    assert_same_updates(model, run_relay(model, settings, layouts, tmp_path), make)


@pytest.mark.slow
def test_state_of_any_shape_is_resharded_exported_and_resumed(tmp_path):
    settings, one, moved = f"optim._target_={__name__}.Preconditioned", tmp_path / "one", tmp_path / "moved"
    steps = run_relay("mixtral", settings, ["ep=2"], one)
    assert open_checkpoint(one).optimizer_slots == {"factors.0", "factors.1", "factors.2", "size", "param_group.count"}
    assert main(["reshard", str(one), str(moved), "parallel.mp=2", "parallel.pp=2"]) == 0
    assert main(["export", str(moved), str(tmp_path / "dcp"), "--format", "dcp"]) == 0
    steps += run_relay("mixtral", f"{settings} checkpoint.resume={moved}", ["dp=1"], tmp_path / "two")
    assert_same_updates("mixtral", steps, lambda shapes, tensor: [Preconditioned(map(tensor, shapes), LR)])


def test_many_rounds_give_the_same(tmp_path):
    steps = run_relay("llama", "optim=muon", ["sharding=2"], tmp_path, prepare=_in_small_rounds)
    assert_same_updates("llama", steps, CASES["plain muon"][1])


def _in_small_rounds(trainer):
    """A rank makes its optimizer before this runs, so it makes it again."""
    owners.ROUND_ELEMENTS, engine = 3000, trainer.engine
    held = list(zip(engine.trained, engine.optimizer.param_groups[0]["params"], strict=True))
    engine.optimizer = type(engine.optimizer)(trainer.config, trainer.blueprint, trainer.groups, held)
    assert len(engine.optimizer._rules["muon"]._gathering.rounds) > 5
