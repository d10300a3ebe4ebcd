"""The tables of scores and timings in the README and the manual are what the stored results say."""

import json
from statistics import median

import pytest
from support import ROOT

from benchmarks.formats import suite
from benchmarks.reporting import manual


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_tables_are_up_to_date(page):
    """If not, run python -m benchmarks.reporting.manual."""
    text = page.read_text()
    assert "<!-- end -->" in text and manual.with_tables(text) == text


def test_a_table_gives_each_seeds_stored_score():
    records = sorted((ROOT / "benchmarks/results/mujoco/records/trpo/Hopper-v4").glob("*.json"))
    scores = [json.loads(path.read_text())["result"]["eval_return_mean"] for path in records]
    cells = f"| {' / '.join(str(round(score)) for score in scores)} | {round(sum(scores) / len(scores))} |"
    assert f"`trpo` on Hopper-v4 | 1,000,000 {cells}" in manual.with_tables(
        "<!-- scores: mujoco --><!-- end -->"
    )


def test_a_table_gives_the_median_ratio_of_the_stored_rounds():
    runs = json.loads((ROOT / "benchmarks/results/speed/throughput.json").read_text())["runs"]
    speeds = {(run["library"], run["seed"]): run["speed"] for run in runs if run["case"] == "ppo-pong"}
    ours, compiled = (median(speeds[side, seed] for seed in (1, 2, 3)) for side in ("plainrl", "compiled"))
    ratios = [speeds["plainrl", seed] / speeds["sb3", seed] for seed in (1, 2, 3)]
    spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    cells = f"| ppo-pong | {ours:.0f}; {compiled:.0f} | {spread} |"
    assert cells in manual.with_tables("<!-- speed: throughput --><!-- end -->")


def test_the_picture_of_speed_has_the_tables_ratios():
    picture = pytest.importorskip("benchmarks.timing.picture")
    drawn = picture.times_sb3(manual.timed_runs("throughput"), "plainrl")
    tabled = {row["Case"]: row["Times SB3"].split()[0] for row in manual.timings("throughput")}
    assert {case: f"{ratio:.2f}" for case, ratio in drawn.items()} == tabled


def test_every_classic_entry_is_recorded_on_all_its_seeds():
    entries = suite.read(ROOT / "benchmarks" / "suites" / "classic.toml").entries
    wanted = {(name, env): list(entry.seeds) for name, entry in entries.items() for env in entry.envs}
    found = {key: [run.seed for run in variant.runs] for key, variant in manual.recorded("classic").items()}
    assert found == wanted


def test_every_classic_entry_reaches_its_target_on_every_seed():
    for key, variant in manual.recorded("classic").items():
        assert variant.target is None or variant.scores("final").min() >= variant.target, key
