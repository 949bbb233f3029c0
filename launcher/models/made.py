"""A model that a script has made, with its values, as the start of a blueprint."""

import torch
from torch import nn

from launcher.models.recipes import Recorder


def adopt(model: nn.Module, recorder: Recorder) -> nn.Module:
    """Move its parameters to the meta device, and their values into `recorder`.

    This is done in place, since the hooks and patches of a copy could still reach the original's weights.
    """
    blanks: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter not in blanks:
                blanks[parameter] = nn.Parameter(recorder.blank_for(parameter.detach()), parameter.requires_grad)
            setattr(module, name, blanks[parameter])
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to("cpu", torch.float32 if buffer.is_floating_point() else buffer.dtype))
    return model
