"""Training in a real Jupyter kernel, on an environment that a cell defines."""

import os
import sys

import pytest
from support import ROOT, TINY, checkpoint, fields, outcome, result, train

manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

FLAGS = {key: value for key, value in TINY.items() if key in fields("ppo")} | {"anneal_lr": False}
FIRST_CELL = f"""
import pathlib, sys
sys.path[:0] = {[str(ROOT), str(ROOT / "tests")]}
import tiny_envs
from algos import ppo

class Mine(tiny_envs.Walk):
    def step(self, action):
        if self.steps == 100:
            print("under way", flush=True)
        return super().step(action)

def train(**flags):
    return ppo.train(ppo.Args(**{FLAGS} | flags))
"""


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs code, and gives what it printed and the name of any error. It can press the stop button."""
    home = tmp_path_factory.mktemp("jupyter")
    kernel = manager.KernelManager(transport="ipc", connection_file=str(home / "k.json"), ip=str(home / "k"))
    kernel.kernel_spec.argv[0] = sys.executable
    kernel.start_kernel(cwd=home, env=os.environ | {"IPYTHONDIR": str(home)})
    client = kernel.client()
    client.start_channels()

    def run(code, interrupt_at=None):
        shown = []

        def show(message):
            text = message["content"].get("text", "")
            if interrupt_at and interrupt_at in text and interrupt_at not in "".join(shown):
                kernel.interrupt_kernel()  # once, as a second press would not wait for the save
            shown.append(text)

        reply = client.execute_interactive(code, output_hook=show, timeout=120)
        return "".join(shown), reply["content"].get("ename")

    try:
        client.wait_for_ready(timeout=120)
        assert run(FIRST_CELL) == ("", None)
        yield run
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


def test_two_runs_in_one_kernel_each_show_a_bar_and_equal_a_scripts(cell, tmp_path):
    expected = outcome(train("ppo", tmp_path / "script", env="tiny_envs:Walk", **FLAGS))
    for name, flags in ("first", "env=Mine"), ("second", "env=lambda: Mine(), parallel_envs=True"):
        shown, error = cell(f"train(run_dir={str(tmp_path / name)!r}, {flags})")
        assert error is None and "100%|" in shown and f"Saved in {tmp_path / name}" in shown
        assert outcome(tmp_path / name) == expected


def test_the_stop_button_saves_the_run_and_leaves_the_kernel_able_to_resume_it(cell, folder, tmp_path):
    shown, error = cell(f"train(run_dir={str(folder)!r}, env=Mine, total_steps=10**9)", "under way")
    step = checkpoint(folder)["step"]
    assert error == "KeyboardInterrupt" and step >= 200 and f"Saved at step {step:,}" in shown

    advice = shown.split("To go on:")[1].strip()
    assert "MODULE" not in advice and f"resume={str(folder)!r}" in advice
    assert cell(f"train(resume={str(folder)!r}, env=Mine, total_steps={step + 32})")[1] is None
    whole = train("ppo", tmp_path / "whole", env="tiny_envs:Walk", **FLAGS | {"total_steps": step + 32})
    assert outcome(folder) == outcome(whole) and result(folder)["steps"] == step + 32

    sleep = "import time; print('asleep', flush=True); time.sleep(100)"
    assert cell(sleep, "asleep")[1] == "KeyboardInterrupt"  # the button is the kernel's again
