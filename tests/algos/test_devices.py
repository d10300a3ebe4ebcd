"""Every script on this machine's GPU. Without one, these are skipped."""

import pytest
import torch
from support import (
    BOX_ONLY,
    DISCRETE_ONLY,
    PIXEL_SCRIPTS,
    SCRIPTS,
    checkpoint,
    crash_at,
    read_json,
    resume,
    script,
    switches,
    tiny_env,
    train,
)
from tiny_envs import SPACES
from torch.optim.optimizer import register_optimizer_step_post_hook

GPU = str(torch.accelerator.current_accelerator(check_available=True))

pytestmark = [
    pytest.mark.skipif(GPU == "None", reason="needs a GPU"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

CASES = [
    *((name, "box", "discrete") for name in SCRIPTS if name not in BOX_ONLY),
    *((name, "discrete", "box") for name in SCRIPTS if name not in DISCRETE_ONLY),
    *((name, image, "discrete") for name in PIXEL_SCRIPTS for image in ("channels_last", "grid", "cameras")),
    *((name, "box", "multi_discrete") for name in ("ppo", "ppo_lstm")),
]


@pytest.mark.parametrize("switched", [False, True])
@pytest.mark.parametrize(("name", "observations", "actions"), CASES)
def test_a_script_learns_on_the_gpu_and_its_policy_acts_on_the_cpu(
    name, observations, actions, switched, folder
):
    devices = set()

    def note(optimizer, *_):
        devices.update(weight.device.type for group in optimizer.param_groups for weight in group["params"])

    flags = tiny_env(name, "Spaced", observations=observations, actions=actions)
    flags |= switches(name) if switched else {}
    with register_optimizer_step_post_hook(note):
        train(name, folder, **flags, device=GPU, eval_episodes=1)
    assert devices == {GPU}
    policy = script(name).load_policy(folder / "best.pt")
    action = policy(policy.spaces.observation_space.sample())  # for her, that has goals too
    assert SPACES[actions].contains(action)


@pytest.mark.parametrize(("first", "second"), [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)])
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_resumes_on_any_device(name, first, second, folder):
    crash_at(50, name, folder, checkpoint_every=48, device=first)
    before = checkpoint(folder)
    resume(name, folder, device=second)
    after = checkpoint(folder)
    assert read_json(folder / "result.json")["steps"] == after["step"] > before["step"] > 0
    assert {weight.device.type for weight in after["policy"].values()} == {second}
