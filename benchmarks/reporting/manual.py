"""Write the tables in the README and the manual, and the picture of speed, from the stored records.

    python -m benchmarks.reporting.manual

Each table stands between a comment that names it, `<!-- scores: NAME -->` or `<!-- speed: PART -->`,
and `<!-- end -->`.
"""

import json
import re
from functools import cache
from pathlib import Path

from ..formats import markdown
from ..formats.markdown import Row
from ..timing.measuring import latest
from ..timing.parts import PARTS
from ..timing.tables import Job, by_case, throughput_summary
from .grouping import find_runs, group
from .variants import Variant

HOME = Path(__file__).resolve().parents[2]
MANUAL = "benchmarks", "recorded-data", "speed", "teams"
PAGES = [HOME / "README.md", *(HOME / "docs" / f"{name}.md" for name in MANUAL)]
HEADLINE_SCRIPTS = "ppo", "trpo", "dqn", "rainbow", "sac_discrete", "sac", "td3"
HEADLINE_ENVS = "CartPole-v1", "Acrobot-v1", "Pendulum-v1"


@cache
def recorded(suite: str) -> dict[tuple[str, str], Variant]:
    tasks = group(find_runs([HOME / "benchmarks" / "results" / suite]))
    variants = {(variant.label, env): variant for env, own in tasks.items() for variant in own}
    return dict(sorted(variants.items()))


def score(value: float) -> str:
    decimals = 0 if abs(value) >= 50 else 1 if abs(value) >= 2 else 2
    return f"{value:.{decimals}f}"


def headline() -> list[Row]:
    means = {key: score(variant.scores("final").mean()) for key, variant in recorded("classic").items()}
    return [
        {"Script": f"`{name}`"} | {env: means.get((name, env), "") for env in HEADLINE_ENVS}
        for name in HEADLINE_SCRIPTS
    ]


def task_name(env: str) -> str:
    """Without its package and arguments. A PettingZoo task is named by its module."""
    return re.split("[.:]", env.split()[0].removesuffix(":parallel_env"))[-1]


def every_seed(suite: str) -> list[Row]:
    rows: list[Row] = [
        {
            "Entry": f"`{name}` on {task_name(env)}",
            "Steps": f"{variant.first.budget:,}",
            "Each seed": " / ".join(map(score, variant.scores("final"))),
            "Mean": score(variant.scores("final").mean()),
            "Published": "; ".join(f"{score(other.mean)} ({other.library})" for other in variant.published),
        }
        for (name, env), variant in recorded(suite).items()
    ]
    return [{key: cell for key, cell in row.items() if any(other[key] for other in rows)} for row in rows]


def scores(name: str) -> list[Row]:
    return headline() if name == "headline" else every_seed(name)


def timed_runs(part: str) -> list[Job]:
    files = (json.loads(path.read_bytes()) for path in HOME.glob("benchmarks/results/speed/*.json"))
    [saved] = (content for content in files if part in content["tables"])  # each file is one machine's
    return latest(saved, part)


def timings(part: str) -> list[Row]:
    return by_case(timed_runs(part), throughput_summary if part == "throughput" else PARTS[part].rows)


def with_tables(page: str) -> str:
    def filled(match: re.Match[str]) -> str:
        kind, name = match.groups()
        rows = scores(name) if kind == "scores" else timings(name)
        return f"<!-- {kind}: {name} -->\n{markdown.table(rows)}\n<!-- end -->"

    return re.sub(r"<!-- (scores|speed): (\S+) -->.*?<!-- end -->", filled, page, flags=re.DOTALL)


if __name__ == "__main__":
    from ..timing.picture import draw  # which needs matplotlib

    draw(timed_runs("throughput"), HOME / "docs" / "speed.png")
    for path in PAGES:
        path.write_text(with_tables(path.read_text()))
