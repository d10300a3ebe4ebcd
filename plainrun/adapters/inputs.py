"""Know the files that flags name by their content: a path may be reused, and differs between machines."""

import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from plainrun.errors import BadInput

READ_IN_FOLDER = {"init": "last.pt", "data": "**/*"}  # by flag; any other folder is known by its path


@functools.cache
def file_hash(path: Path, version: tuple[int, ...]) -> str:
    """A file is read again only when its `version` has changed, as every run of a sweep asks for it."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_of(path: Path) -> str:
    try:
        status = path.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return file_hash(path.resolve(), version)
    except OSError as error:
        raise BadInput(f"cannot read {path} ({error.strerror})") from error


def by_content(value: Any, in_folder: str | None) -> Any:
    """A flag's value, with hashes in place of the paths in it."""
    if isinstance(value, dict):
        return {key: by_content(item, in_folder) for key, item in value.items()}
    if isinstance(value, list):
        return [by_content(item, in_folder) for item in value]
    if not isinstance(value, str):
        return value
    if os.path.isfile(value):
        return [content_of(Path(value))]
    if in_folder and os.path.isdir(value):
        return [content_of(path) for path in sorted(Path(value).glob(in_folder)) if path.is_file()]
    return [value] if os.path.isabs(value) else value  # a record keeps only the last part of such a path


def fingerprints(flags: dict[str, Any]) -> dict[str, str]:
    """For each flag that holds a path, a short text that stands for its value."""
    contents = {name: by_content(value, READ_IN_FOLDER.get(name)) for name, value in flags.items()}
    texts = {
        name: json.dumps(value, sort_keys=True) for name, value in contents.items() if value != flags[name]
    }
    return {name: hashlib.sha256(text.encode()).hexdigest()[:16] for name, text in texts.items()}
