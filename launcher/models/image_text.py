"""Packing and splitting the rows of an image-text model.

The model is given whole rows, puts its images' features in, and may number the tokens by their places in the images.
Only then, where it calls its text model, do positions start anew with each document, and are the tokens cut.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from launcher.models.analysis.trace import Call
from launcher.models.arguments import tensors_in, with_value


class RowCut(NamedTuple):
    positions: Tensor
    """[rows, tokens] of the whole rows: each token's place in its document."""
    mine: Tensor | None
    """The indices of this rank's tokens, in rising order. None: all."""

    def apply(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """To the keyword arguments of the text model."""
        arguments = arguments | {"position_ids": self._by_document(arguments.get("position_ids"))}
        if self.mine is None:
            return arguments
        shape, cut = self.positions.shape, arguments
        is_mine = torch.zeros(shape[1], dtype=torch.bool, device=self.mine.device).index_fill(0, self.mine, True)
        for path, tensor in tensors_in(arguments):
            if path == ("position_ids",):
                tensor = tensor.index_select(-1, self.mine)
            elif tensor.shape[:2] == shape and not _is_by_image_token(path, tensor):
                tensor = tensor.index_select(1, self.mine)
            elif (places := _image_places(arguments, shape)) is not None and _is_by_image_token(path, tensor):
                tensor = tensor[is_mine.expand(shape)[places]]
            cut = with_value(cut, path, tensor)
        return cut

    def _by_document(self, made: Tensor | None) -> Tensor:
        """`made` are the model's own, [..., rows, tokens], which count on from one document to the next."""
        if made is None:
            return self.positions
        made = made.expand(*made.shape[:-2], *self.positions.shape)
        starts = torch.arange(made.shape[-1], device=made.device) - self.positions
        return made - made.gather(-1, starts.expand_as(made)) + made[..., :1]


def why_not_cut(name: str, call: Call, tokens: int) -> str | None:
    """From the traced call of the text model `name`, on one row."""
    if len(call.args) > len(call.kwargs):
        return f"{name} is given arguments by their place"
    places = _image_places(call.kwargs, (1, tokens))
    for path, tensor in tensors_in(call.kwargs):
        is_by_token = tensor.shape[:2] == (1, tokens) or (path == ("position_ids",) and tensor.shape[-1] == tokens)
        is_by_image = places is not None and _is_by_image_token(path, tensor) and len(tensor) == places.sum()
        if not is_by_token and not is_by_image and tensor.shape != (1, 1, tokens, tokens):
            return f"{name} is given {path[0]}, which does not follow the row's tokens"
    return None


def _image_places(arguments: dict[str, Any], shape: tuple[int, ...]) -> Tensor | None:
    """True at the tokens that take features from the tower in later layers too."""
    tensors = (one for name, one in arguments.items() if isinstance(one, Tensor) and name != "attention_mask")
    return next((one for one in tensors if one.dtype == torch.bool and one.shape == shape), None)


def _is_by_image_token(path: tuple[Any, ...], tensor: Tensor) -> bool:
    """Such features come as a list, each [image tokens, width]."""
    return len(path) == 2 and tensor.ndim == 2 and tensor.is_floating_point()
