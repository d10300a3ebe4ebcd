"""A run's CSV files after people have saved them again: rows are kept by their step, or the file is named."""

import shutil

import pytest
from support import contents, crash_at, refusal, resume, rows, typed_walk, walk

SAVING = {"checkpoint_every": 48, "eval_every": 16, "eval_episodes": 1, "log_every": 16}
tables = pytest.mark.parametrize("table", ["episodes.csv", "eval.csv"])


def by_line(change):
    return lambda text: "".join(f"{change(number, line)}\n" for number, line in enumerate(text.splitlines()))


def newest_first(text):
    header, *lines = text.splitlines(keepends=True)
    return header + "".join(sorted(lines, key=lambda line: -int(line.split(",")[0])))


READABLE = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte order mark": lambda text: "\ufeff" + text,
    "no last newline": str.rstrip,
    "empty rows": lambda text: text + "\n,,,\n",
    "quoted": by_line(lambda _, line: ",".join(f'"{cell}"' for cell in line.split(","))),
    "index column": by_line(lambda number, line: f"{number or ''},{line}"),
    "new column": by_line(lambda number, line: f"{line},{'note' if number == 0 else 'é'}"),
    "columns reversed": by_line(lambda _, line: ",".join(reversed(line.split(",")))),
    "sorted": newest_first,
    "row cut off by a kill": lambda text: text + "90,-4",
}
UNREADABLE = {
    "semicolons": lambda text: text.replace(",", ";"),
    "title": lambda text: "My run\n" + text,
    "no header": lambda text: text.split("\n", 1)[1],
    "renamed column": lambda text: text.replace("step", "frame"),
    "total": lambda text: text + "mean,1,2,3\n",
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A finished run, and one whose rows go past its checkpoint."""
    whole, broken = tmp_path_factory.mktemp("whole"), tmp_path_factory.mktemp("broken")
    crash_at(32, "ppo", broken, **SAVING)
    earlier = (broken / "last.pt").read_bytes()
    crash_at(64, "ppo", broken, **SAVING)
    (broken / "last.pt").write_bytes(earlier)
    return walk("ppo", whole, **SAVING), broken


def saved_again(original, folder, table, change):
    path = shutil.copytree(original, folder) / table
    path.write_bytes(change(path.read_text()).encode())
    return path


def numbers(path, like):
    columns = [name for name in rows(like)[0] if name != "seconds"]
    return [[float(row[name]) for name in columns] for row in rows(path)]


@tables
@pytest.mark.parametrize("change", READABLE)
def test_a_resumed_run_has_every_row_once(change, table, originals, folder):
    whole, broken = originals
    path = saved_again(broken, folder, table, READABLE[change])
    resume("ppo", folder)
    assert numbers(path, like=whole / table) == numbers(whole / table, like=whole / table)


def test_a_users_column_outlasts_an_extension(originals, folder):
    path = saved_again(originals[0], folder, "episodes.csv", READABLE["new column"])
    before = rows(path)
    resume("ppo", folder, total_steps=160)
    assert rows(path)[: len(before)] == before and rows(path)[-1]["note"] == ""


@tables
@pytest.mark.parametrize("change", UNREADABLE)
def test_a_table_that_cannot_be_read_is_named_and_may_be_moved_away(change, table, originals, folder, capsys):
    path = saved_again(originals[1], folder, table, UNREADABLE[change])
    before = contents(folder)
    assert (
        table in refusal(capsys, "ppo", *typed_walk("ppo", folder, **SAVING)) and contents(folder) == before
    )
    path.unlink()
    resume("ppo", folder)
    assert int(rows(path)[0]["step"]) >= 32


@pytest.mark.parametrize("change", ["CRLF", "new column", "sorted"])
def test_a_finished_runs_files_are_not_touched(change, originals, folder):
    def status():
        return {path: (data, path.stat().st_mtime_ns) for path, data in contents(folder).items()}

    saved_again(originals[0], folder, "episodes.csv", READABLE[change])
    before = status()
    walk("ppo", folder, **SAVING)
    resume("ppo", folder, eval_episodes=3)
    assert status() == before
