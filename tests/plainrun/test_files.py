"""Damaged and foreign files, and writing a file whole."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from support import (
    checkpoint,
    contents,
    resume,
    script,
)

import common
from plainrun.files import write_atomically


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def flip_a_bit_of_a_weight(path):
    weight = max(checkpoint(path.parent)["policy"].values(), key=torch.numel)
    data = bytearray(path.read_bytes())
    data[data.index(weight.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def mark_as_compressed(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + 10] = zipfile.ZIP_DEFLATED
    path.write_bytes(data)


DAMAGE = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-500]),
    "flipped bit": flip_a_bit_of_a_weight,
    "flipped bit in the index": mark_as_compressed,
    "other zip": lambda path: zipfile.ZipFile(path, "w").close(),
    "plain pickle": lambda path: path.write_bytes(pickle.dumps({"format": 1})),
    "bare tensor": lambda path: torch.save(torch.ones(2), path),
    "bare weights": lambda path: torch.save(checkpoint(path.parent)["policy"], path),
    "later format": lambda path: torch.save(checkpoint(path.parent) | {"format": 99}, path),
    "code": lambda path: torch.save(
        checkpoint(path.parent) | {"step": MakesAFolder(path.parent / "ran")}, path
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_checkpoint_is_refused_and_runs_no_code(damage, halfway):
    DAMAGE[damage](halfway / "last.pt")
    before = contents(halfway)
    for use in (script("ppo").load_policy, lambda folder: resume("ppo", folder)):
        with pytest.raises(common.BadInput, match=r"last\.pt"):
            use(halfway)
    assert contents(halfway) == before and not (halfway / "ran").exists()


@pytest.mark.parametrize("damage", ["missing", "empty", "cut short", "bare tensor", "code"])
def test_a_damaged_best_pt_does_not_block_a_sound_last_pt(damage, halfway):
    DAMAGE[damage](halfway / "best.pt")
    assert checkpoint(resume("ppo", halfway), "best.pt")["step"] == 96 and not (halfway / "ran").exists()


@pytest.mark.parametrize(
    "damaged",
    [
        b"",
        b"\xff",
        b"[]",
        b"{}",
        b'{"eval_return_mean": "high"}',
        b'{"eval_return_mean": 1, "eval_return_std": null}',
    ],
)
def test_a_damaged_result_is_made_again(damaged, halfway):
    resume("ppo", halfway, eval_episodes=2)
    before = contents(halfway)
    (halfway / "result.json").write_bytes(damaged)
    resume("ppo", halfway)
    assert all(
        (halfway / name).read_bytes() == before[halfway / name]
        for name in ("result.json", "eval.csv", "last.pt")
    )


def test_a_policy_cannot_stand_in_for_the_training_state(halfway):
    shutil.copy(halfway / "best.pt", halfway / "last.pt")
    with pytest.raises(common.BadInput, match="training state"):
        resume("ppo", halfway)


@pytest.mark.parametrize(
    "config",
    ["", "[]", '{"format": 1}', json.dumps({"format": 1, "algo": "ppo", "args": {}, "source_hash": ""})],
)
def test_a_damaged_config_is_refused(config, halfway):
    (halfway / "config.json").write_text(config)
    with pytest.raises(common.BadInput, match=r"config\.json"):
        script("ppo").Args(resume=halfway)


def test_two_writers_of_one_file_leave_it_whole(tmp_path):
    path = tmp_path / "data"

    def slowly(file):
        file.write(b"first ")
        file.flush()
        write_atomically(path, lambda other: other.write(b"the second writer's"))
        assert path.read_bytes() == b"the second writer's"
        file.write(b"writer's")

    write_atomically(path, slowly)
    assert path.read_bytes() == b"first writer's" and list(tmp_path.iterdir()) == [path]
