"""The arrays of a dataset as they are stored: in an .npz or HDF5 file, or by Minari."""

import importlib
import importlib.util
import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from plainrun.arrays import Array
from plainrun.errors import BadInput, require
from plainrun.machine import available_memory
from plainrun.spaces import Spaces

HDF5 = (".h5", ".hdf5")
TABLES = (".csv", ".tsv", ".xlsx", ".parquet", ".feather", ".jsonl")
CONVERT = "For a table, see Logs as tables, in docs/recorded-data.md."


@contextmanager
def damage_named(what: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except Exception as error:  # damage can raise almost anything
        raise BadInput(f"{what}: {' '.join(str(error).split()) or repr(error)}") from error


class ArrayFile:
    """An .npz or HDF5 file, whose arrays are read when they are popped."""

    def __init__(self, path: Path) -> None:
        self.path, self.hdf5 = path, path.suffix.lower() in HDF5
        self.damaged = f"{path} is damaged, or is not an {'HDF5' if self.hdf5 else '.npz'} file"
        if self.hdf5:
            require(importlib.util.find_spec("h5py"), f'{path} needs an extra: pip install ".[hdf5]"')
        else:
            unknown = path.suffix.lower() != ".npz" and not zipfile.is_zipfile(path)
            require(not unknown, f"{path} is not an .npz or .hdf5 file.\n{CONVERT}")
        with damage_named(self.damaged):
            self.file = importlib.import_module("h5py").File(path) if self.hdf5 else open_npz(path)

    def __contains__(self, name: str) -> bool:
        with damage_named(self.damaged):
            return name in self.file

    def pop(self, name: str) -> Array:
        where = f"{self.path}: {name!r}"
        with damage_named(f"{where} cannot be read as plain numbers"):
            array = self.file[name]
            if self.hdf5 and hasattr(array, "shape"):  # and is not a group
                size = f"{where} declares {array.nbytes / 1e9:,.1f} GB, of shape {array.shape}"
                require(array.nbytes < available_memory(), f"{size}, which is more than the memory")
                require_written(array, where, sparse=name in ("terminals", "timeouts"))
            return np.asarray(array)

    def close(self) -> None:
        self.file.close()


def open_npz(path: Path) -> Any:
    return np.lib.npyio.NpzFile(path, allow_pickle=False)  # type: ignore[arg-type]


def require_written(array: Any, where: str, sparse: bool) -> None:
    """HDF5 gives zeros for whatever it lacks. Of a `sparse` array, a logger may write only the ones."""
    if not array.is_virtual:
        written, whole = min(array.id.get_storage_size(), 1), min(array.size, 1)
        if array.chunks:
            written = array.id.get_num_chunks()
            whole = math.prod(
                -(-side // chunk) for side, chunk in zip(array.shape, array.chunks, strict=True)
            )
        require(sparse or written >= whole, f"{where} has rows that were never written: cut them off")
        return
    shards, file = array.virtual_sources(), Path(array.file.filename)
    covered = sum(shard.vspace.get_select_npoints() for shard in shards)
    require(covered >= array.size, f"{where} has rows that no shard holds")
    for shard in shards:
        name = Path(file.name if shard.file_name == "." else shard.file_name)
        found = [path for path in (file.parent / name, file.parent / name.name, name) if path.is_file()]
        require(found, f"{where} has rows in the shard {name}, which is missing")
        with importlib.import_module("h5py").File(found[0]) as part:
            require_written(part[shard.dset_name], f"{found[0]}: {shard.dset_name!r}", sparse)


@contextmanager
def open_arrays(source: str, spaces: Spaces, env: str) -> Iterator[ArrayFile | dict[str, Array]]:
    """`env`, if one is named, is what a Minari dataset must have been recorded on."""
    path = Path(source)
    if path.is_file():
        file = ArrayFile(path)
        try:
            yield file
        finally:
            file.close()
        return
    require(path.is_dir() or path.suffix.lower() not in (".npz", *HDF5, *TABLES), f"{source} does not exist")
    if path.is_dir():
        minaris = (path / "metadata.json").exists() or (path / "data" / "metadata.json").exists()
        require(minaris, f"{source} is a folder, and holds no Minari dataset.\n{CONVERT}")
    yield read_minari(source, spaces, env)


def read_minari(source: str, spaces: Spaces, env: str) -> dict[str, Array]:
    """A dataset on this machine, by its id or its folder. Nothing is downloaded."""
    missing = f"{source} is neither a file nor a local Minari dataset"
    require(importlib.util.find_spec("minari"), f'{missing}; those need an extra: pip install ".[minari]"')
    minari = importlib.import_module("minari")
    folder = Path(source) if Path(source).is_dir() else minari.storage.get_dataset_path(source)
    folder = folder / "data" if (folder / "data").is_dir() else folder
    require(folder.is_dir(), f"{missing}: check --data")
    with damage_named(f"cannot read the Minari dataset {source}"):
        metadata = json.loads((folder / "metadata.json").read_bytes())
        # Without them, Minari would build whatever environment the file names.
        has_spaces = metadata.get("observation_space") and metadata.get("action_space")
        require(has_spaces, f"the metadata.json of {source} does not give the observation and action spaces")
        dataset = minari.MinariDataset(folder)
        if env:
            require_recorded_on(env, dataset, spaces, source)
        return minari_arrays(dataset, spaces, source)


def require_recorded_on(env: str, dataset: Any, spaces: Spaces, source: str) -> None:
    """Ids tell, if both have one. Otherwise only the spaces can."""
    name = env.rpartition(":")[2]
    if dataset.env_spec and name in gym.registry:
        require(dataset.env_spec.id == name, f"{source} was recorded on {dataset.env_spec.id}, not on {env}")
        return
    observations = any(alike(dataset.observation_space, space) for space in recorded_spaces(spaces))
    theirs = f"observations in {dataset.observation_space} and actions in {dataset.action_space}"
    same = observations and alike(dataset.action_space, spaces.action_space)
    require(same, f"{source} was not recorded on {env}: it has {' '.join(theirs.split())}")


def alike(one: Any, other: Any) -> bool:
    """Equal, but for the precision of a Box."""
    if isinstance(one, Box) and isinstance(other, Box):
        return one.shape == other.shape and np.allclose([one.low, one.high], [other.low, other.high])
    return bool(one == other)


def recorded_spaces(spaces: Spaces) -> list[Any]:
    """What an environment's own observation space may be, given the one that its mask has been put in."""
    whole = spaces.observation_space
    if not spaces.masked:
        return [whole]
    others = Dict([(key, part) for key, part in whole.items() if key != "action_mask"])
    return [whole, *(others.values() if [*others] == ["observation"] else ()), others]


def minari_arrays(dataset: Any, spaces: Spaces, source: str) -> dict[str, Array]:
    space = dataset.observation_space
    if nested := isinstance(space, Dict | Tuple):
        ours = [own for own in recorded_spaces(spaces) if own == space]  # whose keys may be in another order
        require(ours, f"{source}: 'observations' are {space}: check --env")
    arrays: dict[str, Array] = {}
    start = 0
    for episode in dataset.iterate_episodes():
        obs, steps = episode.observations, len(episode.rewards)
        if nested:
            rows = gym.vector.utils.iterate(gym.vector.utils.batch_space(ours[0], steps + 1), obs)
            obs = np.array([gym.spaces.flatten(ours[0], row) for row in rows])
        parts = {"observations": obs[:-1], "next_observations": obs[1:], "actions": episode.actions}
        parts |= {"rewards": np.asarray(episode.rewards, np.float32), "terminals": episode.terminations}
        if spaces.masked and len(masks := (episode.infos or {}).get("action_mask", ())) == steps + 1:
            parts |= {"action_masks": masks[:-1], "next_action_masks": masks[1:]}
        for name, part in (parts | {"timeouts": np.arange(steps) == steps - 1}).items():
            part = np.asarray(part)
            if name not in arrays:
                dtype = part.dtype if part.dtype.itemsize == 1 else np.result_type(part.dtype, np.float32)
                arrays[name] = np.ones((dataset.total_steps, *part.shape[1:]), dtype)
            arrays[name][start : start + steps] = part
        start += steps
    return {name: array[:start] for name, array in arrays.items()}
