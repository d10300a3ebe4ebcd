"""Writing files atomically, and reading configs and checkpoints."""

import json
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import torch

from plainrun.errors import BadInput, RunFailed, require
from plainrun.spaces import Spaces

FORMAT = 2  # of checkpoints and run folders


def plain(value: Any) -> Any:
    """A copy made of JSON's types. A NumPy scalar would make a checkpoint unloadable."""
    return json.loads(
        json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "dtype") else os.fspath(v))
    )


def shallow(value: Any, levels: int = 50) -> bool:
    """Whether a JSON value is nested no deeper than this."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return levels > 0 and all(shallow(item, levels - 1) for item in items)


def read_json(text: str | bytes) -> Any:
    with suppress(RecursionError):
        if shallow(value := json.loads(text), 60):
            return value
    raise ValueError("it is nested too deeply")


def write_atomically(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Whatever happens, `path` holds either its old content or all of the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch wraps a full disk's OSError in a RuntimeError
        reason = error if isinstance(error, OSError) else error.__context__ or error
        raise RunFailed(f"cannot write {path}, which is unchanged: {reason}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, lambda file: file.write(json.dumps(content, indent=2).encode() + b"\n"))


def require_format(content: Any, path: Path, keys: set[str]) -> dict[str, Any]:
    version = content.get("format") if isinstance(content, dict) else None
    require(isinstance(version, int), f"{path} was not written by plainrl")
    require(content["format"] <= FORMAT, f"{path} is in format {version}: upgrade plainrl to open it")
    intact = keys <= content.keys() and isinstance(content["args"], dict) and "env" in content["args"]
    require(intact, f"{path} is damaged, or was not written by plainrl")
    return dict(content)


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        return require_format(read_json(path.read_bytes()), path, {"algo", "args", "source_hash"})
    except (OSError, ValueError) as error:
        raise BadInput(f"{folder} is not a run folder: its config.json is missing or damaged") from error


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Open a .pt file, or a run folder's last.pt, on the CPU and without running any code."""
    path = Path(path) / "last.pt" if Path(path).is_dir() else Path(path)
    require(path.is_file(), f"{path} does not exist: give a run folder, or a .pt file in one")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch itself does not look at the checksums
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # damage can raise almost anything
        fix = "Evaluate another .pt file of the run, such as best.pt, or start a new run from it with --init."
        raise BadInput(f"{path} is damaged, or was not written by plainrl.\n{fix}") from error
    saved = require_format(checkpoint, path, {"algo", "args", "step", "spaces", "policy"})
    return saved | {"spaces": Spaces(*saved["spaces"]).description}  # format 1 listed every bound
