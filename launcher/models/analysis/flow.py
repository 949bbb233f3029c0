"""Which results of a layer, or of a module ahead of the layers, later layers need: what a pipeline must carry.

A second trace labels each such result, and follows the labels through every operator. Unlike the autograd graph, that
also shows what has no gradient, such as a choice of tokens.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from launcher.compat.torch import base_of, version_of
from launcher.compat.transformers import has_other_hooks
from launcher.models.analysis.parts import Parts
from launcher.models.analysis.trace import Trace
from launcher.models.arguments import Arguments, Key, by_key, entries, tensors_in, with_value
from launcher.shards.model_plan import Carried

# These read only the shape, the type or the device of their other tensors.
_READS_ONLY_FIRST = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_ASKED_BY_US = ("requires_grad", "grad_fn", "_base")
_READS_VALUES_ON_HOST = ("item", "tolist", "__bool__", "__int__", "__float__", "__index__")


class _Inside(NamedTuple):
    """The label of a module's weights, and of what it computes and does not hand on."""

    module: str


_Label = Carried | _Inside


class CannotCut(Exception):
    """Why the model cannot be cut into stages."""


def find_carried(
    model: nn.Module, parts: Parts, trace: Trace, retrace: Callable[[], Trace], tokens: int
) -> list[Carried]:
    """All that crosses a cut, beside the hidden state on its way to the next layer."""
    if not parts.not_a_chain:
        return []
    if not parts.layers:
        raise CannotCut(parts.not_a_chain)
    for name in parts.layers:
        call, *again = trace.calls[name]
        if again:
            raise CannotCut(f"{name} runs more than once")
        if call.input is None or not isinstance(call.output, Tensor) or call.output.shape != call.input.shape:
            raise CannotCut(f"{name} does not return a tensor shaped like its first argument")
    flow = _Flow(model, parts, tokens)
    with flow.following():
        logits = retrace().logits
    flow.read(flow.labels_of(logits), parts.layers[-1], "the logits depend")
    if flow.objection:
        raise CannotCut(flow.objection)
    needed = (replace(one, needed_until=until) for one, until in flow.needed_until.items())
    return [one for one in needed if one.needed_until > one.made_at + flow.is_hidden_state(one)]


class _Flow(TorchFunctionMode):
    def __init__(self, model: nn.Module, parts: Parts, tokens: int) -> None:
        super().__init__()
        self._model, self._parts, self._tokens, self._last = model, parts, tokens, len(parts.layers) - 1
        # What runs ahead of the layers is always on the first one's stage, and what runs behind on the last one's.
        self._places = {name: index for index, name in enumerate(parts.layers)}
        self._places |= dict.fromkeys(parts.before, 0) | dict.fromkeys(parts.after, self._last)
        self._places |= dict(parts.between)
        self._ahead = (*parts.before, *dict(parts.between))
        self._labels = WeakIdKeyDictionary()
        self._running: tuple[str, set[_Label], dict[Key, dict[Key, Any]]] | None = None
        """The module, the labels of its arguments, and what its lists and dicts held as it began."""
        self.needed_until: dict[Carried, int] = {}
        self.objection: str | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        hooked = {name for name in self._places if has_other_hooks(self._model.get_submodule(name))}
        with ExitStack() as stack:
            stack.enter_context(self._model.register_forward_pre_hook(self._label_weights))
            for name in (*self._ahead, *self._parts.layers):
                module = self._model.get_submodule(name)
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                # Ahead of the hooks by which transformers collects hidden states, which stand-ins run too. A hook of
                # the user's runs only where its module does, and so counts as a part of it.
                leave, is_first = partial(self._leave, name), name not in hooked
                stack.enter_context(module.register_forward_hook(leave, with_kwargs=True, prepend=is_first))
            stack.enter_context(self)
            yield

    def labels_of(self, value: Any) -> set[_Label]:
        tensors = [one for _, tensor in tensors_in(value) for one in (tensor, base_of(tensor))]
        return {label for tensor in tensors for label in self._labels.get(tensor, ())}

    def is_hidden_state(self, one: Carried) -> bool:
        return one.module in self._parts.layers and one.argument is None and not one.index

    def read(self, labels: set[_Label], module: str, who: str) -> None:
        place = self._places[module]
        for label in sorted(labels, key=repr):
            if isinstance(label, Carried):
                self.needed_until[label] = max(place, self.needed_until[label])
            elif self._places[label.module] != place:
                self._object(f"{who} on {label.module} other than through what that returns")

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if getattr(getattr(func, "__self__", None), "__name__", "") in _ASKED_BY_US:
            return func(*args, **kwargs)
        given = [tensor for _, tensor in tensors_in((args, kwargs))]
        versions = [version_of(tensor) for tensor in given]
        result = func(*args, **kwargs)
        changed = [tensor for tensor, old in zip(given, versions, strict=True) if version_of(tensor) != old]
        made = [tensor for _, tensor in tensors_in(result) if not any(tensor is one for one in given)]
        labels = self.labels_of(given[:1] if name in _READS_ONLY_FIRST else given)
        if self._running:
            labels.add(_Inside(self._running[0]))
        else:
            self._seen_between_layers(labels, on_host=name in _READS_VALUES_ON_HOST)
        if not name.startswith("new_") and not name.endswith("_like"):
            for tensor in (*made, *changed, *map(base_of, changed)):
                self._labels[tensor] = labels.union(self._labels.get(tensor, ()))
        return result

    def _seen_between_layers(self, labels: set[_Label], on_host: bool) -> None:
        """Every stage runs the model's code between the layers, and has dummies only for hidden states."""
        for label in labels:
            if isinstance(label, Carried):
                has_dummy = self.is_hidden_state(label) or label.module in self._ahead
                if on_host or not has_dummy:
                    self.needed_until[label] = self._last

    def _label_weights(self, model: nn.Module, args: Any) -> None:
        """A tied weight gets no label, since each stage that has one of its modules holds it."""
        holders = WeakIdKeyDictionary()
        for name in self._places:
            module = model.get_submodule(name)
            for tensor in (*module.parameters(), *module.buffers()):
                holders.setdefault(tensor, set()).add(_Inside(name))
        self._labels.update({tensor: labels for tensor, labels in holders.items() if len(labels) == 1})

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        arguments = by_key(args, kwargs)
        labels = self.labels_of(arguments)
        self.read(labels, name, f"{name} depends")
        self._running = name, labels, {key: entries(value) for key, value in _shared(arguments).items()}

    def _leave(self, name: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        assert self._running is not None
        _, given, held = self._running
        shared = _shared(by_key(args, kwargs))
        if stashed := self.labels_of((result, shared)) - given - {_Inside(name)}:
            other = min(label.module for label in stashed)
            self._object(f"{name} depends on {other} other than through its arguments")
        for argument, notes in shared.items():
            for key, note in entries(notes).items():
                if note is not held[argument].get(key):
                    if not all(isinstance(part, Tensor) for part in (note if type(note) is tuple else [note])):
                        self._object(f"{name} leaves later layers a note that is not made of tensors")
                    notes[key] = self._labelled(note, name, argument, key)
        result = self._labelled(result, name, None, None)
        self._running = None
        return result

    def _labelled(self, value: Any, name: str, argument: Key | None, key: Key | None) -> Any:
        """With copies, since a module may return the very tensor that it was given."""
        labels = {}
        for path, tensor in list(tensors_in(value)):
            if not path or (len(path) == 1 and isinstance(path[0], int)):
                index, place = int(path[0]) if path else None, self._places[name]
                label = Carried(name, argument, key, index, place, place, width=tensor.numel() // self._tokens)
                labels[copy := tensor.clone()] = label
                self.needed_until[label] = place
                value = with_value(value, path, copy)
        for copy, label in labels.items():
            # The parts of a note are put back together, so they travel together.
            self._labels[copy] = {label} if argument is None else set(labels.values())
        return value

    def _object(self, cause: str) -> None:
        self.objection = self.objection or cause


def _shared(arguments: Arguments) -> Arguments:
    """Those in which a module can leave something for later ones."""
    return {key: value for key, value in arguments.items() if isinstance(value, list | MutableMapping)}
