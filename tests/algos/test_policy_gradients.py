"""REINFORCE, actor-critic, A2C, TRPO and ACER: their gradients against exact ones."""

import copy
import itertools

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from mathematics import close, rollout_of, spaces_of, spy
from support import checkpoint, outcome, script, train, walk
from torch import distributions, tensor
from torch.func import functional_call, jacrev

import common
from algos import a2c, acer, actor_critic, reinforce, trpo

both_kinds = pytest.mark.parametrize("space", [Discrete(3), Box(-1, 1, (2,))], ids=["Discrete", "Box"])


def random_actor(module, space):
    actor = module.Actor(spaces_of(space), module.Args(hidden=(3,)))
    with torch.no_grad():
        for weight in actor.parameters():
            weight.normal_(0, 0.5)
    return actor


def torchs(actor, obs):
    """The same policy, from torch.distributions."""
    output = actor.net(actor.normalizer(obs))
    if actor.log_std is None:
        return distributions.Categorical(logits=output[:, None])
    return distributions.Normal(output, actor.log_std.exp())


@both_kinds
@pytest.mark.parametrize("module", [reinforce, actor_critic, a2c, trpo], ids=lambda module: module.__name__)
def test_a_policy_is_the_distribution_that_torch_would_give(module, space):
    actor, obs = random_actor(module, space), torch.ones(20_000, 2)
    action, pi, expected = actor.sample_action(obs), actor(obs), torchs(actor, obs)
    assert close(pi.log_prob(action), expected.log_prob(action).sum(-1))
    assert close(pi.entropy(), expected.entropy()[0].sum())
    assert close(actor.best_action(obs), expected.mode)
    assert close(-pi.log_prob(action).mean(), pi.entropy(), 0.03)  # so the samples do come from it


@pytest.mark.parametrize("name", ["reinforce", "actor_critic", "a2c", "trpo", "ppo", "ppo_lstm"])
def test_a_gaussian_policy_starts_with_the_spread_asked_for(name):
    actor = script(name).Actor(spaces_of(Box(-1, 1, (2,))), script(name).Args(initial_std=0.25))
    assert close(actor.log_std.exp(), [0.25, 0.25])


def test_discounted_returns():
    assert close(reinforce.discounted_returns(tensor([1.0, 2, 4]), last_value=8, gamma=0.5), [4, 6, 8])


@pytest.mark.parametrize("baseline", [[0.0, 0.0], [3.0, -1.0]])
@pytest.mark.parametrize("weighted", [True, False])
def test_reinforces_expected_update_is_the_exact_gradient_only_with_gamma_to_the_t(weighted, baseline):
    """Three steps in two states, where the action is the next state. All eight episodes are summed over."""
    args = reinforce.Args(gamma=0.5, discount_gradient=weighted)
    actor, rewards = random_actor(reinforce, Discrete(2)), tensor([[1.0, 0], [-2, 5]])
    probs, value = torchs(actor, torch.eye(2)).probs[:, 0], torch.zeros(2)
    for _ in range(3):
        value = (probs * (rewards + args.gamma * value)).sum(-1)
    expected_loss = 0
    for action in map(tensor, itertools.product([0, 1], repeat=3)):
        state = tensor([0, *action[:2]])
        log_prob = actor(torch.eye(2)[state]).log_prob(action[:, None])
        advantage = (
            reinforce.discounted_returns(rewards[state, action], 0, args.gamma) - tensor(baseline)[state]
        )
        loss = reinforce.policy_gradient_loss(log_prob, advantage, torch.arange(3), args)
        expected_loss += log_prob.sum().exp().detach() * loss
    assert close(trpo.flat_gradient(-expected_loss, actor), trpo.flat_gradient(value[0], actor)) == weighted


def test_the_td_error_has_only_the_semi_gradient_and_the_policy_loss_none_of_it():
    critic = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(critic.weight, 2)
    step = rollout_of([1, 1, 1], terminated=[1], truncated=[2])
    step = step._replace(obs=torch.ones(3, 1, 1), next_obs=torch.full((3, 1, 1), 3.0))
    delta = actor_critic.td_error(step, critic, gamma=0.5)
    assert close(delta[:, 0], [1 + 3 - 2, 1 - 2, 1 + 3 - 2])

    log_prob, args = (
        torch.zeros(3, 1, requires_grad=True),
        actor_critic.Args(gamma=0.5, discount_gradient=True),
    )
    actor_critic.policy_gradient_loss(log_prob, delta, step.age, args).backward()
    assert close(-log_prob.grad[:, 0], [2, -0.5, 0.5])
    assert critic.weight.grad is None
    delta.sum().backward()
    assert close(critic.weight.grad, -3)


@both_kinds
def test_trpos_kl_is_torchs(space):
    old, new, obs = random_actor(trpo, space), trpo.Actor(spaces_of(space), trpo.Args()), torch.randn(5, 2)
    expected = distributions.kl_divergence(torchs(old, obs), torchs(new, obs)).sum(-1).mean()
    assert close(trpo.kl_divergence(old(obs), new(obs)), expected)


@both_kinds
def test_the_fisher_product_is_that_of_the_explicit_matrix(space):
    """F = mean[J' M J], with J the Jacobian of the distribution's parameters and M their own information."""
    actor, observations = random_actor(trpo, space), torch.randn(4, 2)

    def distribution(weights, obs):
        pi = functional_call(actor, weights, obs)
        return pi.parts[0].softmax(-1) if actor.log_std is None else torch.cat([pi.mode, pi.log_std])

    weights, fisher = dict(actor.named_parameters()), 0
    for obs in observations:
        jacobian = torch.cat([part.flatten(1) for part in jacrev(distribution)(weights, obs).values()], 1)
        if actor.log_std is None:
            information = 1 / distribution(weights, obs)
        else:
            information = torch.cat([(-2 * actor.log_std).exp(), tensor([2.0, 2.0])])
        fisher += jacobian.T @ information.diag() @ jacobian / len(observations)

    old = copy.deepcopy(actor).requires_grad_(False)
    product = trpo.fisher_product(trpo.kl_divergence(old(observations), actor(observations)), actor, 0.1)
    for vector in torch.randn(3, len(fisher)):
        assert close(product(vector), fisher @ vector + 0.1 * vector)


def test_conjugate_gradient():
    matrix = tensor([[4.0, 1], [1, 3]])
    assert close(trpo.conjugate_gradient(matrix.mv, tensor([1.0, 2]), steps=10), [1 / 11, 7 / 11])
    assert close(trpo.conjugate_gradient(matrix.mv, torch.zeros(2), steps=10), 0)


@both_kinds
@pytest.mark.parametrize("max_kl", [0.01, 0.5])
def test_accepted_steps_keep_the_kl_bound(space, max_kl):
    actor, obs = random_actor(trpo, space), torch.randn(64, 2)
    for _ in range(5):
        with torch.no_grad():
            before, advantage = distributions.Independent(torchs(actor, obs), 1), torch.randn(64)
            action = before.sample()
        trpo.trust_region_step(actor, obs, action, advantage, trpo.Args(max_kl=max_kl, damping=1e-3))
        after = distributions.Independent(torchs(actor, obs), 1)
        assert 0 < distributions.kl_divergence(before, after).mean() <= max_kl
        assert (advantage * ((after.log_prob(action) - before.log_prob(action)).exp() - 1)).mean() > 0


@both_kinds
def test_a_failed_line_search_leaves_the_weights_unchanged(space, monkeypatch):
    actor, obs = random_actor(trpo, space), torch.randn(64, 2)
    before, action = copy.deepcopy(actor.state_dict()), actor.sample_action(obs).detach()
    monkeypatch.setattr(trpo, "conjugate_gradient", lambda product, gradient, steps: -gradient)  # downhill
    assert trpo.trust_region_step(actor, obs, action, torch.randn(64), trpo.Args())["step_length"] == 0
    torch.testing.assert_close(actor.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ends", "ratio", "expected"),
    [
        ({"terminated": [1]}, 0.5, [2, 2]),
        ({"terminated": [1]}, 7, [1.5, 2]),
        ({"truncated": [0, 1]}, 0.5, [2.5, 7]),
    ],
)
def test_retrace(ends, ratio, expected):
    q, next_value, ratios = tensor([[9.0], [4]]), tensor([[3.0], [10]]), tensor([[0.1], [ratio]])
    assert close(acer.retrace(rollout_of([1, 2], **ends), q, next_value, ratios, gamma=0.5)[:, 0], expected)


@pytest.mark.parametrize(("truncation", "q"), [(1.0, [1.0, -2, 4]), (0.1, [1.0, -2, 4]), (100, [7.0, 0, 0])])
def test_acers_expected_update_on_a_bandit_is_the_exact_gradient(truncation, q):
    """Under another behaviour policy. It needs a true critic only where the ratios are cut."""
    logits = tensor([1.0, 0, -1], requires_grad=True)
    rewards, behaviour = tensor([1.0, -2, 4]), tensor([0.1, 0.2, 0.7])
    probs, args = logits.softmax(-1), acer.Args(truncation=truncation, entropy_coef=0.3)
    by_action = acer.policy_gradient(probs, behaviour, tensor(q), torch.arange(3), rewards, args)
    expected = torch.autograd.grad(probs, logits, behaviour @ by_action, retain_graph=True)[0]
    assert close(expected, torch.autograd.grad(probs @ (rewards - 0.3 * probs.log()), logits)[0])


def test_acers_trust_region_changes_only_a_step_that_breaks_it():
    probs, average = tensor([0.5, 0.5]), tensor([1.0, 0.0])  # k is -2, 0
    gradients = acer.within_trust_region(tensor([[-3.0, 1], [3, 1]]), probs, average, limit=1)
    assert close(gradients, [[-0.5, 1], [3, 1]])


@pytest.mark.parametrize("poisson", [False, True])
def test_acer_replays_whole_segments_with_their_behaviour_policy(poisson, tmp_path, monkeypatch):
    samples = spy(monkeypatch, acer.SegmentReplay, "sample")
    flags = {"replay_ratio": 3, "poisson": poisson, "lr": 0, "normalize_obs": False, "buffer_size": 40}
    train("acer", tmp_path, env="tiny_envs:Counter", **flags)
    assert len(samples) == 15 if not poisson else 5 < len(samples) < 30  # five rollouts follow the wait
    actor = acer.load_policy(tmp_path).network
    for _, (rollout, behaviour) in samples:
        assert close(rollout.obs[1:], (rollout.obs[:-1] + 1) % 3)
        assert close(behaviour, actor(rollout.obs), 1e-6)
    assert len(checkpoint(tmp_path)["state"]["replay"]["filled"][0]) == 6


def test_a_new_network_is_not_an_odd_function():
    """One that is cannot make the product of two inputs, which A2C on Pendulum then never finds."""
    torch.manual_seed(0)
    net, x = a2c.mlp(3, (64, 64), 1, gain=1), torch.randn(100, 3)
    assert (net(x) + net(-x)).std() > 0.01


@pytest.mark.parametrize(("rate", "other"), [("lr", "critic"), ("critic_lr", "actor")])
@pytest.mark.parametrize("name", ["reinforce", "actor_critic", "a2c", "acer"])
def test_each_learning_rate_moves_only_its_own_network(name, rate, other, tmp_path):
    flags = {"lr": 0, "critic_lr": 0, "normalize_obs": False}
    still, trained = (outcome(walk(name, tmp_path / str(lr), **flags | {rate: lr})) for lr in (0, 0.01))
    assert [part for part in ("actor", "critic") if still[part] == trained[part]] == [other]


def test_acers_targets_and_directions_are_constants_to_its_losses():
    """Or the value loss would teach the actor, and the policy loss the critic."""
    probs, q = torch.full((2, 1, 2), 0.5, requires_grad=True), torch.ones(2, 1, 2, requires_grad=True)
    target = acer.retrace(rollout_of([1, 2]), q[..., 0], q[..., 1], probs[..., 0], gamma=0.5)
    gradient = acer.policy_gradient(probs, probs, q, torch.zeros(2, 1).long(), target, acer.Args())
    trusted = acer.within_trust_region(gradient, probs, probs, limit=1)
    assert not (target.requires_grad or gradient.requires_grad or trusted.requires_grad)


@pytest.mark.parametrize("name", ["reinforce", "actor_critic", "a2c", "trpo", "acer"])
def test_the_first_update_sees_observations_as_the_policy_that_played_did(name, tmp_path):
    """A normaliser changes nothing until it is updated, which must wait for the update's end."""
    on, off = (walk(name, tmp_path / str(flag), total_steps=1, normalize_obs=flag) for flag in (True, False))
    on, off = outcome(on), outcome(off)
    assert off["actor"].items() < on["actor"].items() and off["critic"].items() < on["critic"].items()
    assert script(name).load_policy(tmp_path / "True").network.normalizer.count > 0


@pytest.mark.parametrize("name", ["actor_critic", "ppo_lstm", "pqn", "trpo"])
@pytest.mark.parametrize(("fraction", "count"), [(0.5, 48), (1, 96)])
def test_the_moments_are_those_of_the_first_part_of_a_run(name, fraction, count, folder):
    walk(name, folder, total_steps=96, normalize_fraction=fraction)
    assert script(name).load_policy(folder).network.normalizer.count == count


def test_trpo_learns_from_the_actions_that_it_drew_and_not_the_clipped_ones(tmp_path, monkeypatch):
    draws, updates = spy(monkeypatch, common.Gaussian, "sample"), spy(monkeypatch, trpo, "trust_region_step")
    train("trpo", tmp_path, env="Pendulum-v1", initial_std=3)
    learned_from = torch.cat([action for (_, _, action, *_), _ in updates])
    assert torch.equal(learned_from, torch.cat([action for _, action in draws]))
    assert learned_from.abs().max() > 3


def test_a2cs_advantages_are_gaes():
    rollout = rollout_of([1, 2, 3, 4, 5, 6], terminated=[1], truncated=[3])
    value, next_value = torch.randn(2, 6, 1)
    advantage = a2c.advantages(rollout, value, next_value, a2c.Args(gamma=0.9, gae_lambda=0.7))
    assert close(advantage, common.gae(rollout, value, next_value, 0.9, 0.7))


@pytest.mark.parametrize("name", ["a2c", "acer", "actor_critic", "ppo_lstm", "pqn", "trpo"])
def test_a_step_in_which_a_simulator_only_reset_is_not_learned_from(name, folder, monkeypatch):
    """Whatever such a step holds, the weights come out the same."""
    stack, resets = common.stack, []

    def garbled(steps, device):
        rollout = stack(steps, device)
        resets.append(resetting := rollout.age < 0)
        rollout.action[resetting] = 1 - rollout.action[resetting]
        rollout.next_obs[resetting] += 5
        return rollout

    flags = {"env": "batched_envs:Clocks", "env_kwargs": {"mask": "ignoring"}}
    flags |= {"normalize_advantage": True} if name == "a2c" else {}
    expected = outcome(train(name, folder / "plain", **flags))
    monkeypatch.setattr(common, "stack", garbled)
    found = outcome(train(name, folder / "garbled", **flags))
    assert torch.cat(resets).any()
    assert found["policy"] == expected["policy"] and found.get("critic") == expected.get("critic")


@pytest.mark.parametrize("name", ["actor_critic", "fqi"])
def test_one_wild_reward_is_learned_from_as_a_merely_large_one(name, folder, monkeypatch):
    step = common.Envs.step

    def blowing_up(envs, action):
        taken = step(envs, action)
        taken.reward[:] = 1
        taken.reward[0] = 4e9 if envs.run.step == 40 else 1
        return taken

    monkeypatch.setattr(common.Envs, "step", blowing_up)
    logged = []
    monkeypatch.setattr(common.Run, "log", lambda _, **metrics: logged.extend(metrics.values()))
    walk(name, folder)
    assert max(float(torch.as_tensor(value).detach().abs().max()) for value in logged) < 1e3
