"""benchmarks/playing/scripts.py: each script gets its own common.py and its own modules."""

import sys

import pytest
from support import ROOT

import common
from benchmarks.playing import scripts

NEEDS = ("Args",)
SCRIPT = """
import common, nets
Args = nets.WIDTH
def late():
    from layers import deep
    return deep.WIDTH
"""


def make_copy(folder, width):
    (folder / "layers").mkdir(parents=True)
    (folder / "common.py").write_text("class BadInput(Exception): ...\nclass RunFailed(Exception): ...")
    for name in ("nets.py", "layers/deep.py"):
        (folder / name).write_text(f"WIDTH = {width}")
    (folder / "mine.py").write_text(SCRIPT)
    return folder / "mine.py"


def test_two_copies_do_not_share_the_modules_beside_them(tmp_path):
    search_path = sys.path.copy()
    for width in (1, 2):
        with scripts.load(make_copy(tmp_path / str(width), width), NEEDS) as script:
            assert (script.Args, script.late()) == (width, width)
            assert script.common.__file__ == str(tmp_path / str(width) / "common.py")
    assert sys.modules["common"] is common and sys.path == search_path
    assert not {"nets", "layers", "layers.deep"} & sys.modules.keys()


def test_one_copy_loads_inside_another(tmp_path):
    with scripts.load(make_copy(tmp_path / "a", 1), NEEDS) as outer:
        with scripts.load(make_copy(tmp_path / "b", 2), NEEDS) as inner:
            assert inner.Args == 2
        assert sys.modules["nets"] is outer.nets


def test_our_own_script_finds_our_common():
    with scripts.load(ROOT / "algos" / "ppo.py", needs=("Args", "train", "load_policy")) as script:
        assert script.common.__file__ == common.__file__


@pytest.mark.parametrize("kind", ["BadInput", "RunFailed"])
def test_a_copys_own_error_becomes_ours(tmp_path, kind):
    with (
        pytest.raises(getattr(common, kind), match="no good"),
        scripts.load(make_copy(tmp_path, 1), NEEDS) as script,
    ):
        raise getattr(script.common, kind)("no good")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine.py", None, "is not a Python file"),
        ("common.py", None, r"finds no common\.py"),
        ("nets.py", None, "No module named 'nets'"),
        ("mine.py", "def", "cannot import .*invalid syntax"),
        ("mine.py", "import common", "lacks Args"),
    ],
)
def test_what_is_not_a_whole_script_is_refused(tmp_path, name, text, message):
    path = make_copy(tmp_path, 1)
    (tmp_path / name).unlink()
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(common.BadInput, match=message), scripts.load(path, NEEDS):
        pass
    assert sys.modules["common"] is common
