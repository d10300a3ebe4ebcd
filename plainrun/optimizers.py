"""The optimiser that --optimizer names."""

import inspect
import typing
from collections.abc import Iterable
from typing import Any, Literal

import torch

from plainrun.errors import BadInput, require

OptimizerName = Literal["adam", "rmsprop", "sgd", "adadelta"]


def make_optimizer(
    name: OptimizerName, parameters: Iterable[Any], kwargs: dict[str, Any], **defaults: Any
) -> torch.optim.Optimizer:
    """The named optimiser with the user's `kwargs`, over those of the script's `defaults` that it takes."""
    kinds = torch.optim.Adam, torch.optim.RMSprop, torch.optim.SGD, torch.optim.Adadelta
    kind: Any = dict(zip(typing.get_args(OptimizerName), kinds, strict=True))[name]
    require("lr" not in kwargs, "give the learning rate as --lr, not in --optimizer-kwargs")
    defaults["fused" if name == "adam" else "foreach"] = True  # one call for all parameters, not one each
    defaults = {key: value for key, value in defaults.items() if key in inspect.signature(kind).parameters}
    try:
        kwargs = {key: tuple(map(float, v)) if isinstance(v, list) else v for key, v in kwargs.items()}
        optimizer: torch.optim.Optimizer = kind(parameters, **defaults | kwargs)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise BadInput(f"--optimizer-kwargs do not suit {name}: {error}") from error
    optimizer.register_load_state_dict_post_hook(lay_out_like_weights)
    return optimizer


def lay_out_like_weights(optimizer: torch.optim.Optimizer) -> None:
    """Fused Adam pairs numbers by their place in memory, which for saved moments may have been another."""
    for weight, state in optimizer.state.items():
        for key, value in state.items():
            if weight.ndim == 4 and getattr(value, "shape", None) == weight.shape:
                state[key] = torch.empty_like(weight).copy_(value)
