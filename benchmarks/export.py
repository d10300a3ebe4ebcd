"""Write a saved policy as one ONNX file, which needs neither torch nor plainrl.

The file takes a batch of raw observations and gives actions in the environment's units. It is written only
if onnxruntime and `load_policy` agree on real episodes.

    python benchmarks/export.py RUN --out policy.onnx
"""

import copy
import itertools
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch import Tensor, nn

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
    from benchmarks import evaluate
else:
    from .. import common
    from . import evaluate
from plainrun.environments import Env
from plainrun.policies import play

MEMORY_AXIS = -2  # where torch's recurrent layers keep the batch
TOLERANCE = 1e-3  # for a real number, as a share of its scale
TIES = 0.005  # the share of steps at which rounding may tip a discrete action to its neighbour in value
BATCH_SIZES = (1, 32)  # the check alternates between these


@dataclass(kw_only=True)
class Args(evaluate.PlayArgs):
    out: Path = Path("policy.onnx")  # the .onnx file to write
    episodes: common.Size = 3  # how many to check the file on


class Part(NamedTuple):
    """One array of an observation, which is one input of the file."""

    keys: tuple[Any, ...]  # that lead to it through Dicts and Tuples
    space: Any

    def of(self, obs: Any) -> common.Array:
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


# The graph --------------------------------------------------------------------------------------------------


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


def encode(spaces: common.Spaces, arrays: list[Tensor]) -> Tensor:
    """`Spaces.encode` in torch, for a batch."""
    if not spaces.image:
        pairs = zip(parts(spaces.observation_space), arrays, strict=True)
        return torch.cat([flatten(part.space, array) for part, array in pairs], 1)
    [image] = arrays
    older_axes = (2, 0, 1) if spaces.channels_last else range(image.ndim - 1)
    axes = getattr(spaces, "axes", older_axes)  # a user's older copy of common.py does not name them
    return image.float().permute(0, *(axis + 1 for axis in axes)).reshape(-1, *spaces.obs_shape)


def decode(spaces: common.Spaces, action: Tensor) -> Tensor:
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
    """All that `common.Policy` does, as a function of tensors that keeps no state."""

    def __init__(self, policy: common.Policy) -> None:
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


def blank_memory(policy: common.Policy) -> Tensor | None:
    """What a recurrent policy remembers at an episode's start."""
    if not hasattr(policy.network, "reset"):
        return None
    policy.reset()
    memory = getattr(policy.network, "memory", None)
    common.require(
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


def trace(policy: common.Policy, examples: list[Any], shapes: list[Any]) -> Any:
    whole = WholePolicy(policy).eval()
    try:
        with traceable_len(policy.network), warnings.catch_warnings(action="ignore"):
            return torch.onnx.export(whole, (*examples,), dynamic_shapes=shapes, dynamo=True, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().split("\n")[0]
        raise common.BadInput(
            f"torch cannot export this network: {cause}\n"
            "Its best_action must use only torch, and not branch on a tensor's values."
        ) from error


def convert(policy: common.Policy) -> bytes:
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


# The check --------------------------------------------------------------------------------------------------

Arrays = dict[str, common.Array]  # by the file's names for them


def played(env: Env, policy: common.Policy, seeds: list[int]) -> Iterator[Arrays]:
    """For each step, what the file should take and give, as a batch of one."""
    space = policy.spaces.observation_space
    inputs = dict(zip(input_names(space), parts(space), strict=True))
    for seed in seeds:
        memory = blank_memory(policy)
        for obs, action, *_ in play(env, policy, seed):
            step = {name: part.of(obs)[None] for name, part in inputs.items()}
            step["action"] = Part((), policy.spaces.action_space).of(action)[None]
            if memory is not None:
                next_memory = policy.network.memory.clone()
                step |= {"memory": memory.numpy(), "next_memory": next_memory.numpy()}
                memory = next_memory
            yield step


def batch_axis(name: str) -> int:
    return MEMORY_AXIS if name in ("memory", "next_memory") else 0


def batches(steps: Iterator[Arrays]) -> Iterator[Arrays]:
    for size in itertools.cycle(BATCH_SIZES):
        if not (rows := list(itertools.islice(steps, size))):
            return
        yield {name: np.concatenate([row[name] for row in rows], batch_axis(name)) for name in rows[0]}


def differing(spaces: common.Spaces, name: str, found: common.Array, expected: common.Array) -> common.Array:
    """For each step of a batch, whether this output is further from the policy's than rounding explains."""
    if name == "next_memory":
        close = np.isclose(found, expected, TOLERANCE, TOLERANCE)
    elif has_real_actions(spaces):
        scale = spaces.radius.reshape(spaces.action_space.shape)
        close = np.isclose(found, expected, 4 * np.finfo(expected.dtype).eps, TOLERANCE * scale)
    else:
        close = found == expected
    by_step = np.moveaxis(close, batch_axis(name), 0)
    return np.asarray(~by_step.reshape(len(by_step), -1).all(1))


def has_real_actions(spaces: common.Spaces) -> bool:
    return bool(spaces.continuous and spaces.action_space.dtype.kind == "f")


def verify(session: Any, env: Env, policy: common.Policy, seeds: list[int]) -> str:
    """Refuse a file that does not act as the policy does. Of one that does, say how well."""
    inputs = [port.name for port in session.get_inputs()]
    outputs = [port.name for port in session.get_outputs()]
    fixed = any(isinstance(port.shape[batch_axis(port.name)], int) for port in session.get_inputs())
    common.require(not fixed, "this network fixes the size of its batch: use x.shape[0], not len or int")
    steps, wrong = 0, dict.fromkeys(outputs, 0)
    for batch in batches(played(env, policy, seeds)):
        steps += len(batch["action"])
        results = session.run(outputs, {name: batch[name] for name in inputs})
        for name, found in zip(outputs, results, strict=True):
            wrong[name] += int(differing(policy.spaces, name, found, batch[name]).sum())
    for name, count in wrong.items():
        allowed = 0 if name != "action" or has_real_actions(policy.spaces) else TIES * steps
        if count > allowed:
            raise common.RunFailed(
                f"the file's {name} differs from the policy's at {count:,} of {steps:,} steps, so it was not "
                "written.\nIs best_action random, or does it mix a batch's rows, or keep other state?"
            )
    return f"onnxruntime gave the policy's action at {steps - wrong['action']:,} of {steps:,} steps."


def export(args: Args) -> Path:
    """Convert the policy, check the result, and only then write it."""
    seeds = args.seeds()
    evaluate.require_output("--out", args.out, ".onnx")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        evaluate.require_extra("exporting", module, "export")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    with evaluate.open_run(args) as (policy, env):
        model = convert(policy)
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        print(verify(session, env, policy, seeds))
    common.write_atomically(args.out, lambda file: file.write(model))
    for role, ports in (("input ", session.get_inputs()), ("output", session.get_outputs())):
        for port in ports:
            print(f"  {role}  {port.name}: {port.type} [{', '.join(map(str, port.shape))}]")
    print(f"Saved the policy in {args.out}")
    return args.out


def main() -> None:
    torch.set_num_threads(1)  # more only slow a batch of one down
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # or it lists what torchvision would add
    with common.clear_errors():
        export(tyro.cli(Args, description=__doc__))


if __name__ == "__main__":
    main()
