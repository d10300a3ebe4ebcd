"""Recorded transitions."""

import importlib
import importlib.metadata
import importlib.util
import json
import math
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Dict, Discrete, MultiDiscrete, Tuple
from torch import Tensor

from plainrun.arrays import Array
from plainrun.errors import BadInput, require, say
from plainrun.gym_spaces import categories, is_category
from plainrun.spaces import Spaces


class Dataset(dict[str, Tensor]):
    """Recorded transitions under D4RL's names, from an .npz or HDF5 file or a local Minari dataset.

    Actions are as a network gives them, and observations are ready for `Spaces.expand`. In place of
    `timeouts` it has `ended`, which marks each episode's last row as far as the file tells. `env` is the id
    that a Minari dataset should have been recorded on.
    """

    def __init__(
        self, source: Any, spaces: Spaces, required: Sequence[str], optional: Any = (), env: str = ""
    ):
        self.source, self.spaces, self.env, self.checksum = source, spaces, env, 0
        with self.open() as arrays:
            for name in required:
                found = name in arrays or (name == "next_observations" and "terminals" in arrays)
                require(found, f"{source} has no {name!r} array; it needs {', '.join(required)}")
            clues = ["terminals", "timeouts" if "timeouts" in arrays else "next_observations"]
            for name in dict.fromkeys([*required, *optional, *clues]):
                if name in arrays:
                    self[name] = torch.from_numpy(self.read(arrays, name))
        obs = self["observations"]
        self["ended"] = self.get("terminals", torch.zeros(len(obs), dtype=torch.bool)).clone()
        if "timeouts" in self:
            self["ended"] |= self.pop("timeouts")
        elif "next_observations" in self:
            self["ended"][:-1] |= (self["next_observations"][:-1] != obs[1:]).any(1)
        elif "next_observations" in required:
            say(f"warning: {source} has no 'timeouts', so its episodes are taken to end only at 'terminals'.")
        if "next_observations" in required and "next_observations" not in self:
            self.add_next_observations()

    def add_next_observations(self) -> None:
        """Take them from the next row. A terminal row needs none, and any other last row is dropped."""
        obs, ended = self["observations"], self["ended"]
        ended[-1] = True
        self["next_observations"] = torch.where(ended[:, None], obs, obs.roll(-1, 0))
        kept = self["terminals"] | ~ended
        require(kept.any(), f"{self.source} has no 'next_observations', and no row that another follows")
        ended[:-1] |= ~kept[1:]
        self.update({name: tensor[kept] for name, tensor in self.items()})

    def open(self) -> Any:
        path = Path(self.source)
        if not path.is_file():
            return nullcontext(read_minari(str(self.source), self.spaces, self.env))
        try:
            if path.suffix.lower() in (".h5", ".hdf5"):
                return importlib.import_module("h5py").File(path, "r")
            return np.lib.npyio.NpzFile(self.source, allow_pickle=False)
        except ImportError as error:
            raise BadInput(f'{path} needs an extra: pip install ".[hdf5]"') from error
        except (OSError, zipfile.BadZipFile) as error:
            raise BadInput(f"{path} is not an .npz or .hdf5 file, or is damaged: {error}") from error

    def read(self, arrays: Any, name: str) -> Array:
        where = f"{self.source}: {name!r}"
        try:
            array = np.asarray(arrays[name])
        except Exception as error:  # damage can raise almost anything
            raise BadInput(f"{where} holds pickled objects, or is damaged: save plain numbers") from error
        require(array.dtype.kind in "biuf", f"{where} holds {array.dtype} values: save plain numbers")
        require(array.ndim and len(array), f"{where} has no rows")
        rows = len(self.get("observations", array))
        require(len(array) == rows, f"{where} has {len(array):,} rows, but 'observations' has {rows:,}")
        space, shape = None, tuple[int, ...]()
        if name == "actions" or name.endswith("observations"):
            space = self.spaces.action_space if name == "actions" else self.spaces.observation_space
            shape = (self.spaces.obs_size,) if space.shape is None else space.shape
        wanted = tuple(side for side in shape if side != 1)
        fits = array[0].squeeze().shape in (wanted, (math.prod(shape),))
        require(fits, f"{where} has rows of shape {array.shape[1:]}, not {shape}: check --env")
        return self.convert(array.reshape(rows, -1), name, space)

    def convert(self, array: Array, name: str, space: Any) -> Array:
        def check(valid: Array, fault: str) -> None:
            row = valid.all(1).argmin()
            require(valid[row].all(), f"{self.source}: {name!r} {fault} in row {row}: {array[row]}")

        if array.dtype.itemsize > 1 or not name.endswith("observations"):  # bytes are converted by the batch
            with np.errstate(over="ignore"):
                array = array.astype(np.float32, copy=False)
            check(np.isfinite(array), "is not finite")
        array = np.ascontiguousarray(array)
        self.checksum = zlib.crc32(array.data, self.checksum)
        if name in ("terminals", "timeouts"):
            check((array == 0) | (array == 1), "is neither 0 nor 1")
            return array[:, 0].astype(bool)
        if name == "weights":
            check(array >= 0, "is negative")
        if isinstance(space, Discrete | MultiDiscrete):
            check(is_category(space, array), f"is not in {space}")
            counts, start = categories(space)
            array = array.astype(np.int64 if name == "actions" else np.int32)
            array += counts.cumsum() - counts - start  # each value's column in a one-hot code
            return array[:, 0] if name == "actions" else array
        if name == "actions":
            low, high, radius = self.spaces.low, self.spaces.high, self.spaces.radius
            if (array.min(0) < low - 1e-4).any() or (array.max(0) > high + 1e-4).any():
                say(f"warning: {self.source}: {name!r} leaves {space}, and is clipped to it.")
            array.clip(low, high, out=array)
            array -= self.spaces.center
            array /= np.where(radius > 0, radius, 1)
        return array[:, 0] if space is None else array

    def state_dict(self) -> dict[str, int]:
        return {"checksum": self.checksum}

    def load_state_dict(self, state: dict[str, int]) -> None:
        require(state == self.state_dict(), f"{self.source} has changed since this run began: use --init")


def read_minari(source: str, spaces: Spaces, env: str = "") -> dict[str, Array]:
    """A dataset on this machine, by its id or its folder. Nothing is downloaded."""
    missing = f"{source} is neither a file nor a local Minari dataset"
    require(not source.endswith((".npz", ".h5", ".hdf5")), f"{source} does not exist: check --data")
    require(importlib.util.find_spec("minari"), f'{missing}; those need an extra: pip install ".[minari]"')
    minari = importlib.import_module("minari")
    folder = Path(source) if Path(source).is_dir() else minari.storage.get_dataset_path(source)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    require(folder.is_dir(), f"{missing}: check --data")
    try:
        metadata = json.loads((folder / "metadata.json").read_bytes())
        # Without them, Minari would build whatever environment the file names.
        has_spaces = metadata.get("observation_space") and metadata.get("action_space")
        require(has_spaces, "its metadata.json does not give the observation and action spaces")
        dataset = minari.MinariDataset(folder)
        if env and dataset.env_spec and dataset.env_spec.id != env.rpartition(":")[2]:
            say(f"warning: {source} was recorded on {dataset.env_spec.id}, but --env is {env}.")
        return minari_arrays(dataset, spaces)
    except Exception as error:  # damage can raise almost anything
        raise BadInput(f"cannot read the Minari dataset {source}: {str(error) or repr(error)}") from error


def minari_arrays(dataset: Any, spaces: Spaces) -> dict[str, Array]:
    nested = isinstance(dataset.observation_space, Dict | Tuple)
    same = not nested or dataset.observation_space == spaces.observation_space
    require(same, f"'observations' are {dataset.observation_space}: check --env")
    arrays: dict[str, Array] = {}
    start = 0
    for episode in dataset.iterate_episodes():
        obs, steps = episode.observations, len(episode.rewards)
        if nested:
            batched = gym.vector.utils.batch_space(spaces.observation_space, steps + 1)
            obs = np.array([*map(spaces.encode, gym.vector.utils.iterate(batched, obs))])
        parts = {"observations": obs[:-1], "next_observations": obs[1:], "actions": episode.actions}
        parts |= {"rewards": episode.rewards, "terminals": episode.terminations}
        for name, part in (parts | {"timeouts": np.arange(steps) == steps - 1}).items():
            part = np.asarray(part)
            if name not in arrays:
                dtype = np.float32 if part.dtype.itemsize > 1 or name == "rewards" else part.dtype
                arrays[name] = np.empty((dataset.total_steps, *part.shape[1:]), dtype)
            arrays[name][start : start + steps] = part
        start += steps
    return {name: array[:start] for name, array in arrays.items()}


def split_by_episode(ended: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """Training and validation rows. Episodes are held out at even intervals, so one keeps its side as more
    are added. Where no second episode is known, twenty blocks of consecutive rows stand in for them.
    """
    episode = ended.cumsum(0) - ended.long()  # each row's
    if not ended[:-1].any():
        episode = torch.arange(len(ended)) * 20 // len(ended)
    quota = (fraction * torch.arange(int(episode[-1]) + 2).double()).ceil()  # held out among the first n
    held_out = quota[episode + 1] > quota[episode]
    training, validation = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]
    return training if len(training) else validation, validation if len(validation) else training
