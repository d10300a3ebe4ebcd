"""What a run reports while it trains."""

import csv
import io
import math
import operator
import shlex
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from tqdm import tqdm

from plainrun.arrays import check_finite
from plainrun.copies import Finished
from plainrun.errors import say
from plainrun.files import write_atomically
from plainrun.flags import is_importable
from plainrun.folder import COLUMNS, RunFolder
from plainrun.source import PROJECT
from plainrun.state import as_tensor
from plainrun.stored_values import storable


class Curves:
    """A TensorBoard event file. SummaryWriter writes from a thread, which a full disk only crashes."""

    def __init__(self, file: IO[bytes], first_step: int) -> None:
        self.records, self.flush = RecordWriter(file), file.flush
        self.write(file_version="brain.Event:2")
        self.write(step=first_step, session_log={"status": "START"})  # hides older points from this step on

    def write(self, **event: Any) -> None:
        self.records.write(event_pb2.Event(wall_time=time.time(), **event).SerializeToString())

    def add(self, step: int, points: dict[str, Any]) -> None:
        values = [{"tag": tag, "simple_value": float(value)} for tag, value in points.items()]
        self.write(step=step, summary={"value": values})


class Logs:
    """The CSV files, TensorBoard, the progress bar and the closing lines. Lines wait here until `flush`."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.total_steps = folder, folder.args.total_steps
        self.headers: dict[str, Sequence[str]] = dict(COLUMNS)
        self.earlier: dict[str, list[dict[str, Any]]] = {table: [] for table in COLUMNS}  # before a resume
        self.lines: dict[str, list[str]] = {table: [] for table in COLUMNS}
        self.points: list[tuple[int, dict[str, Any]]] = []
        self.metrics: dict[str, Tensor | float] = {}
        self.recent_returns: deque[float] = deque(maxlen=20)
        self.curves = Curves(io.BytesIO(), 0)  # these two are replaced by `open`
        self.bar: tqdm[Any] = tqdm(disable=True)

    def rewind(self, step: int) -> None:
        """Take up a resumed run's rows as far as its checkpoint. The later ones will be written again."""
        self.points.clear()
        self.recent_returns.clear()
        for table in COLUMNS:
            self.lines[table].clear()
            self.earlier[table] = [row for row in self.folder.read_rows(table) if float(row["step"]) <= step]
            if self.earlier[table]:
                self.headers[table] = list(self.earlier[table][0])
        self.recent_returns.extend(float(row["return"]) for row in self.earlier["episodes"])

    def open(self, step: int, cleanup: ExitStack) -> None:
        for table in COLUMNS:
            content = self.table_of(table, self.earlier[table])
            self.earlier[table] = []
            write_atomically(self.folder.file(f"{table}.csv"), operator.methodcaller("write", content))
        self.open_curves(step + 1, cleanup)
        notebook = type(sys.stderr).__module__.startswith("ipykernel")
        hidden = not (sys.stderr and (sys.stderr.isatty() or notebook))
        self.bar = tqdm(total=self.total_steps, initial=step, unit="step", unit_scale=True, disable=hidden)

    def open_curves(self, first_step: int, cleanup: ExitStack) -> None:
        starts = len([*self.folder.absolute.glob("events.out.tfevents.*")])  # read in order of name
        file = self.folder.file(f"events.out.tfevents.{starts:06}").open("ab")
        self.curves = Curves(file, first_step)

        @cleanup.callback
        def close() -> None:
            with suppress(OSError), self.bar:  # a full disk has been reported already, by a write
                file.close()

    def table_of(self, table: str, rows: list[dict[str, Any]]) -> bytes:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.headers[table], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()

    def flush(self) -> None:
        for step, points in self.points:
            self.curves.add(step, points)
        self.points.clear()
        self.curves.flush()
        for table in COLUMNS:
            with self.folder.file(f"{table}.csv").open("ab") as file:
                header = b"" if file.tell() else self.table_of(table, [])
                file.write(header + "".join(self.lines[table]).encode())
            self.lines[table].clear()

    def add_rows(self, table: str, step: int, seconds: float, *columns: Sequence[float]) -> None:
        """A simulator may end hundreds of episodes in a step, and a template is far quicker than `csv`."""
        cells = dict(zip(COLUMNS[table], (str(step), "{0}", "{1}", f"{seconds:.3f}"), strict=True))
        template = ",".join(cells.get(name, "") for name in self.headers[table]) + "\n"
        self.lines[table] += map(template.format, *columns)

    def add_episodes(self, step: int, seconds: float, episodes: Finished) -> None:
        self.add_rows("episodes", step, seconds, episodes.totals, episodes.lengths)
        self.recent_returns.extend(episodes.totals)
        points: dict[str, list[Any]] = {}
        for info in episodes.infos:
            for key, value in info.items():
                if isinstance(value, int | float | np.integer | np.floating | np.bool_):
                    points.setdefault(f"info/{key}", []).append(float(value))
        points |= {"charts/episodic_return": episodes.totals, "charts/episodic_length": episodes.lengths}
        self.points.append((step, {tag: sum(values) / len(values) for tag, values in points.items()}))

    def add_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items():
            self.metrics[name] = value = value if isinstance(value, float) else as_tensor(name, value)
            if name.endswith("loss"):
                check_finite(name, float(value.sum()) if isinstance(value, Tensor) else value, step)

    def write_metrics(self, step: int, speed: float) -> None:
        score = f"return {rounded(np.mean(self.recent_returns))}" if self.recent_returns else "no episode yet"
        if not self.recent_returns and "validation_loss" in self.metrics:
            score = f"validation loss {self.metrics['validation_loss']:.3g}"
        points: dict[str, Tensor | float] = {"charts/SPS": speed}
        for name, value in self.metrics.items():
            if isinstance(value, Tensor) and value.ndim:
                points[f"losses/{name}_std"] = value.float().std(correction=0)
                name, value = f"{name}_mean", value.float().mean()
            points[f"losses/{name}"] = value
        self.metrics.clear()
        self.points.append((step, points))
        self.flush()
        bar, total, shown = self.bar, self.total_steps, self.bar.n or 0
        if bar.disable and 5 * step // total > 5 * shown // total:  # a pipe gets five lines
            say(f"step {step:,} of {total:,}, {score}, {speed:,.0f} steps/s", sys.stdout)
            bar.n = step
        bar.set_postfix_str(score, refresh=False)
        bar.update(min(step, total) - shown)

    def command(self, script: Path, *flags: str) -> str:
        """The shell command that runs a script, installed or not, on this run's folder."""
        installed = PROJECT in script.parents and not (PROJECT / "plainrun").is_dir()
        path = script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
        program = ["plainrl-" + script.stem.replace("_", "-")] if installed else ["python", str(path)]
        name = self.folder.args.env_name
        env = ["--env", name if is_importable(name) else "MODULE:NAME"] if ":" in name else []
        return shlex.join([*program, *flags, str(self.folder.path), *env])

    def how_to_resume(self) -> str:
        """A command or, if only Python can give the environment or one of its arguments, a call."""
        args, script = self.folder.args, self.folder.script
        again = [name for name in ("env_kwargs", "eval_env_kwargs") if not storable(getattr(args, name))]
        if is_importable(args.env_name) and not again:
            return self.command(script, "--resume")
        given = ", ".join(f"{name}=..." for name in ("env", *again))
        return f"{script.stem}.train({script.stem}.Args(resume={str(self.folder.path)!r}, {given}))"

    def conclude(self, step: int, seconds: float, result: dict[str, Any]) -> None:
        self.bar.close()
        folder, script, home = self.folder.path, self.folder.script, PROJECT
        scores = []
        for kind, label in ("eval", "Final return"), ("sampled", "With sampled actions"):
            if (mean := result.get(f"{kind}_return_mean")) is not None:
                scores.append(
                    f"{label} {estimate(mean, result[f'{kind}_return_std'], result['eval_episodes'])}"
                )
        if returns := self.recent_returns:
            scores.append(f"Training return {estimate(np.mean(returns), np.std(returns), len(returns))}")
        lines = [f"Trained for {step:,} steps in {seconds:.1f} s. Saved in {folder}", *scores]
        lines.append(f"Curves:   {shlex.join(['tensorboard', '--logdir', str(folder)])}")
        if (evaluate := home / "benchmarks" / "evaluate.py").exists():
            copied = [] if script.parent == home / "algos" else ["--script", str(script)]
            lines.append(f"Evaluate: {self.command(evaluate, *copied)}")
        say("\n".join(filter(None, lines)), sys.stdout)


def rounded(value: Any, size: Any = 0) -> str:
    """With one decimal or, for a value and a `size` that are both below 1, three digits of the larger."""
    size = max(abs(value), size)
    return f"{value:.{2 - math.floor(math.log10(size)) if 0 < size < 1 else 1}f}"


def estimate(mean: Any, std: Any, episodes: int) -> str:
    if episodes < 2:
        return f"{rounded(mean)} (1 episode)"
    error = std / math.sqrt(episodes - 1)
    return f"{rounded(mean, error)} +/- {rounded(error, abs(mean))} (standard error, {episodes} episodes)"
