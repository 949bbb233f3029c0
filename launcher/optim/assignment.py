"""Which rule updates each parameter of the unsplit model, and what state that keeps. Every rank finds the same."""

from collections.abc import Iterator

from launcher.config.schema.train import OptimConfig
from launcher.config.targets import blaming
from launcher.errors import Problem
from launcher.models.blueprint import Blueprint
from launcher.optim.custom import TARGET_KEY, CustomOptimizer
from launcher.optim.groups import GroupSettings, by_settings, group_problems, group_settings, trained_names
from launcher.optim.muon import MUON_SLOT, muon_matrices
from launcher.optim.rule import built_in_slots
from launcher.optim.trial import ANY_SHAPE, is_elementwise
from launcher.optim.whole import state_samples

StateShapes = dict[str, dict[str, tuple[int, ...]]]
"""For each trained parameter, the unsplit shape of each slot."""


class Assignment:
    def __init__(self, optim: OptimConfig, blueprint: Blueprint) -> None:
        self._optim, self._shapes = optim, blueprint.shapes
        settings = group_settings(optim, blueprint)
        self.apart = {name: settings.pop(name) for name in blueprint.custody if name in settings}
        """The parameters that a plugin updates."""
        self._slots_apart = {name: blueprint.custody[name].slots for name in self.apart}
        self.muon = {name: settings.pop(name) for name in muon_matrices(optim, blueprint)}
        self.whole: dict[str, GroupSettings] = {}
        """The parameters that an optimizer of the user's must see whole."""
        self.in_pieces: dict[GroupSettings, list[str]] = {}
        for own, names in by_settings(settings).items():
            if optim._target_ and not is_elementwise(own.applied_to(optim)):
                self.whole |= dict.fromkeys(names, own)
            else:
                self.in_pieces[own] = names

    def state_shapes(self) -> StateShapes:
        optim, shapes = self._optim, self._shapes
        state = {name: {MUON_SLOT: shapes[name]} for name in self.muon} | self._slots_apart
        with blaming(TARGET_KEY, ANY_SHAPE):
            for own, names in self.in_pieces.items():
                slots = CustomOptimizer(own.applied_to(optim), []).slots if optim._target_ else built_in_slots(optim)
                state |= {name: dict.fromkeys(slots, shapes[name]) for name in names}
            for name, sample in state_samples(optim, self.whole, shapes).items():
                state[name] = {slot: tuple(like.shape) for slot, like in sample.slots.items()}
        return state


def assignment_problems(optim: OptimConfig, blueprint: Blueprint) -> Iterator[Problem]:
    """What of `optim` would have no effect on this model."""
    yield from group_problems(optim, blueprint)
    if optim.name == "muon" and not optim._target_ and trained_names(blueprint) and not muon_matrices(optim, blueprint):
        cause = "muon updates the matrices inside the layers, and none of those is trained"
        fix = (
            "use optim=adamw"
            if blueprint.parts.layers
            else "name the layers with model.plan.layers, or use optim=adamw"
        )
        yield Problem("optim", cause, fix)
