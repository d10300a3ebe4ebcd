"""Turn a policy, from raw observations to the environment's actions, into an ONNX graph."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch import Tensor, nn

from plainrun.arrays import Array
from plainrun.errors import BadInput, require
from plainrun.policies import Policy
from plainrun.spaces import Spaces

MEMORY_AXIS = -2  # where torch's recurrent layers keep the batch


class Part(NamedTuple):
    """One array of an observation, which is one input of the file."""

    keys: tuple[Any, ...]  # that lead to it through Dicts and Tuples
    space: Any

    def of(self, obs: Any) -> Array:
        for key in self.keys:
            obs = obs[key]
        return np.asarray(obs, self.space.dtype).reshape(self.space.shape)


def parts(space: Any, keys: tuple[Any, ...] = ()) -> list[Part]:
    """In the order that Gymnasium's `flatten` lays them out."""
    if not isinstance(space, Dict | Tuple):
        return [Part(keys, space)]
    children = space.items() if isinstance(space, Dict) else enumerate(space)
    return [part for key, child in children for part in parts(child, (*keys, key))]


def input_names(space: Any) -> list[str]:
    paths = [[str(key) for key in part.keys] for part in parts(space)]
    bare = [".".join(path) for path in paths]
    if isinstance(space, Dict) and not {"", "action", "memory", "next_memory"} & set(bare):
        return bare
    return [".".join(["obs", *path]) for path in paths]


def flatten(space: Any, batch: Tensor) -> Tensor:
    """[batch, features], with a one-hot code for each discrete value."""
    batch = batch.reshape(batch.shape[0], -1)
    if not isinstance(space, Discrete | MultiDiscrete):
        return batch.float()
    counts = np.ravel(space.n if isinstance(space, Discrete) else space.nvec).tolist()
    codes = [
        batch[:, column, None].long() == torch.arange(start, start + count)
        for column, (start, count) in enumerate(zip(np.ravel(space.start).tolist(), counts, strict=True))
    ]
    return torch.cat(codes, 1).float()


def encode(spaces: Spaces, arrays: list[Tensor]) -> Tensor:
    """`Spaces.encode` in torch, for a batch."""
    if not spaces.image:
        pairs = zip(parts(spaces.observation_space), arrays, strict=True)
        return torch.cat([flatten(part.space, array) for part, array in pairs], 1)
    [image] = arrays
    axes = spaces.cameras[0].axes
    return image.float().permute(0, *(axis + 1 for axis in axes)).reshape(-1, *spaces.obs_shape)


def decode(spaces: Spaces, action: Tensor) -> Tensor:
    """`Spaces.decode` in torch."""
    space = spaces.action_space
    if spaces.grid is not None:
        table = torch.from_numpy(spaces.decode(np.arange(len(spaces.grid))))
        return table[action.reshape(-1)]
    if isinstance(space, Box):
        real = torch.float64 if space.dtype.itemsize == 8 else torch.float32  # some runtimes lack float64
        numbers = spaces.center, spaces.radius, spaces.low, spaces.high
        center, radius, low, high = (torch.tensor(array, dtype=real) for array in numbers)
        action = (center + radius * action.to(real)).maximum(low).minimum(high)
        action = action if space.dtype.kind == "f" else action.round()
    else:
        action = action.reshape(-1, spaces.start.size) + torch.tensor(spaces.start.ravel(), dtype=torch.int64)
    return action.reshape(-1, *space.shape).to(getattr(torch, space.dtype.name))


class WholePolicy(nn.Module):
    """All that `Policy` does, as a function of tensors that keeps no state."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.network, self.spaces = copy.deepcopy(policy.network), policy.spaces

    def forward(self, arrays: list[Tensor], memory: Tensor | None = None) -> tuple[Tensor, ...]:
        obs = encode(self.spaces, arrays)
        if memory is None:
            return (decode(self.spaces, self.network.best_action(obs)),)
        blank, self.network.memory = self.network.memory, memory
        action = self.network.best_action(obs)
        next_memory, self.network.memory = self.network.memory, blank
        return decode(self.spaces, action), next_memory


def blank_memory(policy: Policy) -> Tensor | None:
    """What a recurrent policy remembers at an episode's start."""
    if not hasattr(policy.network, "reset"):
        return None
    policy.reset()
    memory = getattr(policy.network, "memory", None)
    require(
        isinstance(memory, Tensor) and memory.shape[MEMORY_AXIS:-1] == (1,) and not memory.any(),
        "to be exported, a network's reset() must set self.memory to one tensor of zeros, [..., 1, size]",
    )
    return memory


@contextmanager
def traceable_len(network: Any) -> Iterator[None]:
    """Python's `len` must return an int, which would fix the size of the batch at that of the example."""
    script_globals = network.best_action.__globals__
    script_globals["len"] = lambda sized: sized.shape[0] if isinstance(sized, Tensor) else len(sized)
    try:
        yield
    finally:
        del script_globals["len"]


def trace(policy: Policy, examples: list[Any], shapes: list[Any]) -> Any:
    whole = WholePolicy(policy).eval()
    try:
        with traceable_len(policy.network), warnings.catch_warnings(action="ignore"):
            return torch.onnx.export(whole, (*examples,), dynamic_shapes=shapes, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        raise BadInput(
            f"torch cannot export this network: {cause}\n"
            "Its best_action must use only torch, and not branch on a tensor's values."
        ) from error


def convert(policy: Policy) -> bytes:
    """The ONNX file's content."""
    space = policy.spaces.observation_space
    batch = torch.export.Dim("batch", max=2**31)  # torch 2.7 cannot slice a batch of unbounded size
    # Examples have two rows, since torch takes a batch of one for a constant.
    arrays = [torch.from_numpy(np.ones((2, *part.space.shape), part.space.dtype)) for part in parts(space)]
    examples: list[Any] = [arrays]
    shapes: list[Any] = [[{0: batch}] * len(arrays)]
    inputs, outputs = input_names(space), ["action"]
    if (memory := blank_memory(policy)) is not None:
        examples.append(torch.cat([memory, memory], MEMORY_AXIS))
        shapes.append({memory.ndim + MEMORY_AXIS: batch})
        inputs.append("memory")
        outputs.append("next_memory")
    program = trace(policy, examples, shapes)
    graph = program.model.graph
    for node in graph:
        node.metadata_props.clear()  # tracebacks, which would publish the paths on this machine
        for value in node.outputs:
            value.name = f"/{value.name}"  # or a Dict's key, such as "linear", could be taken already
    for value, name in zip([*graph.inputs, *graph.outputs], [*inputs, *outputs], strict=True):
        value.name = name
    return bytes(program.model_proto.SerializeToString())
