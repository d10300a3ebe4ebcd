"""DrQ-v2 against worked numbers."""

import pytest
import torch
from gymnasium.spaces import Box
from mathematics import batch_of, close, make_constant, spaces_of
from support import checkpoint, comparable, script, tiny_env, train

import common
from algos import drq


def shift_for(side, max_shift=0.05):
    return drq.RandomShift(common.Camera(Box(0, 255, (2, side, side), "uint8")), max_shift)


@pytest.mark.parametrize(("side", "pad"), [(84, 4), (32, 2)])
def test_a_shift_is_one_crop_for_all_channels_of_an_image_whose_edge_repeats(side, pad):
    torch.manual_seed(0)
    rows = torch.arange(side, dtype=torch.uint8)[:, None].expand(side, side)
    shifted = shift_for(side)(torch.stack([rows, rows.T]).expand(1500, 2, side, side)).long()
    moves = shifted[:, :, side // 2, side // 2] - side // 2
    assert len(moves.unique(dim=0)) == (2 * pad + 1) ** 2 and moves.abs().max() == pad
    expected = (torch.stack([rows, rows.T]).long() + moves[..., None, None]).clamp(0, side - 1)
    assert shifted.equal(expected)


@pytest.mark.parametrize("name", ["drq", "mrq"])
def test_pictures_are_shifted_in_updates_and_not_in_acting(name, folder, monkeypatch):
    calls, kind = set(), script(name).RandomShift
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda it, x: calls.add((len(x), it.training)) or forward(it, x))
    flags = tiny_env(name, "Spaced", observations="channels_last")
    train(name, folder, **flags, num_envs=3, total_steps=36)
    assert (3, False) in calls and (8, True) in calls and not {(3, True), (8, False)} & calls


def test_the_papers_encoder_gives_39200_features():
    spaces = common.Spaces(
        ["Box", 0, 255, "uint8", [3, 84, 84, 3]], ["Box", [-1], [1], "float32"], cameras=[0]
    )
    assert drq.Actor(spaces, drq.Args(preset="dmc")).feature_size == 39_200


def test_a_picture_is_centred_on_grey():
    spaces = common.Spaces(["Box", 0, 255, "uint8", [32, 32, 3]], ["Box", [-1], [1], "float32"], cameras=[0])
    actor, seen = drq.Actor(spaces, drq.Args()), []
    first = next(layer for layer in actor.modules() if isinstance(layer, torch.nn.Conv2d))
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].unique().item()))
    for level in (0, 255):
        actor.encode(torch.full((1, 3, 32, 32), level, dtype=torch.uint8))
    assert seen == [-0.5, 0.5]


def test_bfloat16_rounds_the_features_of_updates_and_not_those_of_acting():
    spaces = common.Spaces(["Box", 0, 255, "uint8", [32, 32, 3]], ["Box", [-1], [1], "float32"], cameras=[0])
    actor = drq.Actor(spaces, drq.Args(bfloat16=True, max_shift=0))
    pictures = torch.randint(256, (4, 3, 32, 32), dtype=torch.uint8)
    rounded, exact = actor.train().encode(pictures), actor.eval().encode(pictures)
    assert rounded.equal(rounded.bfloat16().float()) and not exact.equal(exact.bfloat16().float())
    assert rounded.dtype == torch.float32 and (rounded - exact).norm() < 0.02 * exact.norm()


def test_the_noise_falls_linearly_and_then_stays():
    args = drq.Args(noise_steps=100)
    assert close([drq.falling_std(step, args) for step in (0, 50, 100, 900)], [1, 0.55, 0.1, 0.1])


def test_noise_is_clipped_and_a_gradient_passes_the_bounds():
    actor = drq.Actor(spaces_of(Box(-1, 1, (1,))), drq.Args())
    make_constant(actor.net[-1], [1.0])  # a mean of 0.7616, where tanh has the slope 0.42
    action = actor(torch.zeros(500, 2), std=100, clip=0.3)
    assert close([action.min().item(), action.max().item()], [0.4616, 1])
    action.mean().backward()
    assert close(actor.net[-1][-1].bias.grad, 0.42, 1e-3)


def test_the_target_takes_the_lower_critic():
    spaces, args = spaces_of(Box(-1, 1, (1,))), drq.Args()
    actor, critic = drq.Actor(spaces, args), drq.Critic(2, spaces, args)
    for net, value in zip(critic.nets, (5.0, 3.0), strict=True):
        make_constant(net, [value])
    assert close(drq.td_target(batch_of([1, 2], 0.5), actor, critic, 0.2, args), [2.5, 3.5])


def test_only_the_critics_loss_trains_the_encoder(tmp_path):
    def encoder(label, **flags):
        flags |= tiny_env("drq", "Spaced", observations="channels_last") | {"total_steps": 32}
        weights = checkpoint(train("drq", tmp_path / label, **flags))["policy"]
        return comparable({key: weight for key, weight in weights.items() if key.startswith("encoder")})

    assert encoder("still", lr=0, critic_lr=0) == encoder("actor", critic_lr=0) != encoder("critic", lr=0)
