"""The cases that speed.py measures."""

from dataclasses import dataclass
from typing import Any, Literal

Settings = dict[str, Any]

PEER_NAMES = {  # of our flags, where Stable-Baselines3 and SBX have another
    "num_envs": "n_envs",
    "rollout_steps": "n_steps",
    "n_step": "n_steps",
    "epochs": "n_epochs",
    "lr": "learning_rate",
    "clip": "clip_range",
    "value_coef": "vf_coef",
    "entropy_coef": "ent_coef",
    "train_every": "train_freq",
    "target_every": "target_update_interval",
    "epsilon_start": "exploration_initial_eps",
    "epsilon_end": "exploration_final_eps",
    "target_noise_std": "target_policy_noise",
    "max_kl": "target_kl",
    "cg_steps": "cg_max_steps",
    "damping": "cg_damping",
    "backtracks": "line_search_max_iter",
    "backtrack_ratio": "line_search_shrinking_factor",
}


@dataclass(frozen=True, kw_only=True)
class Throughput:
    """Equal work for each library. No setting that changes the work is left to a default."""

    script: str
    env: str
    family: Literal["atari", "minatar"] | None = None  # the function of pixels.py that makes a peer's
    peers: dict[str, str]  # each library's class
    warm_up: int  # steps before the clock starts, by when learning has begun and JAX has compiled
    steps: int  # steps that are timed
    period: int  # steps after which the pattern of updates repeats; a whole number of these is timed
    shared: Settings  # given to every library, under our names
    ours: Settings  # flags that make our script do what the peers always do
    theirs: Settings  # and the converse
    compiles: bool = True  # whether our script takes --compile

    @property
    def flags(self) -> Settings:
        return self.shared | self.ours

    @property
    def settings(self) -> Settings:
        return {PEER_NAMES.get(name, name): value for name, value in self.shared.items()} | self.theirs


def both(name: str) -> dict[str, str]:
    return {"sb3": f"stable_baselines3.{name}", "sbx": f"sbx.{name}"}


def layers(widths: Any, **more: Any) -> Settings:
    return {"policy_kwargs": {"net_arch": widths} | more}


def features(width: int, **more: Any) -> Settings:
    """Convolutions and one hidden layer, followed directly by the outputs."""
    return {"policy": "CnnPolicy"} | layers([], features_extractor_kwargs={"features_dim": width}, **more)


# The peers have the same activations as our scripts: tanh on-policy, and ReLU with replay or images.
ADVANTAGES = {"gamma": 0.99, "gae_lambda": 0.95}
LOSS = ADVANTAGES | {"value_coef": 0.5, "entropy_coef": 0, "max_grad_norm": 0.5}
PPO = LOSS | {"lr": 3e-4, "clip": 0.2, "normalize_advantage": True}
RAW = {"normalize_obs": False, "normalize_reward": False}
UNNORMALIZED = RAW | {"hidden": [64, 64]}
OUR_PPO = UNNORMALIZED | {"optimizer": "adam", "anneal_lr": False, "value_clip": 0, "target_kl": 0}
OUR_MLP_PPO = OUR_PPO | {"shared_trunk": False, "critic_lr": 0, "poisson_epochs": False, "learn_std": True}
REPLAY = {"num_envs": 1, "buffer_size": 100_000, "learning_starts": 300, "gradient_steps": 1, "n_step": 1}
ACTOR_CRITIC = REPLAY | {"train_every": 1, "batch_size": 256, "lr": 3e-4}
OUR_ACTOR_CRITIC = {"hidden": [256, 256], "critic_lr": 3e-4}
# A peer skips its network on a random step, so epsilon stays at the level of most of a long run.
DQN = REPLAY | {"train_every": 4, "tau": 1.0, "epsilon_start": 0.05, "epsilon_end": 0.05}
PLAIN_DQN = {"double_q": False, "dueling": False, "prioritized": False}
OUR_DQN = PLAIN_DQN | RAW | {"optimizer": "adam", "anneal_lr": False, "huber": True, "layer_norm": False}

THROUGHPUT = {
    "ppo-cartpole": Throughput(
        script="ppo",
        env="CartPole-v1",
        peers=both("PPO"),
        warm_up=1024,
        steps=15_360,
        period=512,
        shared=PPO | {"num_envs": 4, "rollout_steps": 128, "batch_size": 128, "epochs": 4},
        ours=OUR_MLP_PPO,
        theirs=layers([64, 64]),
    ),
    "ppo-halfcheetah": Throughput(
        script="ppo",
        env="HalfCheetah-v5",
        peers=both("PPO"),
        warm_up=2048,
        steps=4096,
        period=2048,
        shared=PPO | {"num_envs": 1, "rollout_steps": 2048, "batch_size": 64, "epochs": 10},
        ours=OUR_MLP_PPO,
        theirs=layers([64, 64]),
    ),
    "dqn-cartpole": Throughput(
        script="dqn",
        env="CartPole-v1",
        peers=both("DQN"),
        warm_up=600,
        steps=5000,
        period=500,
        shared=DQN | {"batch_size": 128, "lr": 1e-3, "target_every": 500},
        ours=OUR_DQN | {"hidden": [128, 128]},
        theirs=layers([128, 128]),
    ),
    "sac-halfcheetah": Throughput(
        script="sac",
        env="HalfCheetah-v5",
        peers=both("SAC"),
        warm_up=318,
        steps=240,
        period=1,
        shared=ACTOR_CRITIC | {"tau": 0.005},
        ours=OUR_ACTOR_CRITIC | RAW | {"learn_alpha": True},
        theirs=layers([256, 256]) | {"ent_coef": "auto"},
    ),
    "td3-halfcheetah": Throughput(
        script="td3",
        env="HalfCheetah-v5",
        peers=both("TD3"),
        warm_up=318,
        steps=360,
        period=2,
        shared=ACTOR_CRITIC | {"tau": 0.005, "policy_delay": 2, "noise_std": 0.1, "target_noise_std": 0.2},
        ours=OUR_ACTOR_CRITIC | RAW | {"noise": "gaussian", "critic_weight_decay": 0},
        theirs=layers([256, 256]),
    ),
    "crossq-halfcheetah": Throughput(
        script="crossq",
        env="HalfCheetah-v5",
        peers={"sb3": "sb3_contrib.CrossQ", "sbx": "sbx.CrossQ"},
        warm_up=318,
        steps=150,
        period=3,
        shared=ACTOR_CRITIC | {"policy_delay": 3},
        # Renormalisation from the first batch, since a long run spends most of its time with it on.
        ours=OUR_ACTOR_CRITIC
        | {"critic_hidden": [256, 256], "learn_alpha": True, "renorm_after": 0, "normalize_reward": False},
        theirs=layers([256, 256], renorm_warmup_steps=0) | {"ent_coef": "auto"},
    ),
    "a2c-cartpole": Throughput(
        script="a2c",
        env="CartPole-v1",
        peers={"sb3": "stable_baselines3.A2C"},
        warm_up=800,
        steps=20_000,
        period=40,
        shared=LOSS | {"num_envs": 8, "rollout_steps": 5, "lr": 7e-4, "normalize_advantage": False},
        ours=UNNORMALIZED | {"optimizer": "rmsprop", "critic_lr": 7e-4, "anneal_lr": False},
        theirs=layers([64, 64]) | {"use_rms_prop": True},
    ),
    "trpo-halfcheetah": Throughput(
        script="trpo",
        env="HalfCheetah-v5",
        peers={"sb3": "sb3_contrib.TRPO"},
        warm_up=1024,
        steps=5120,
        period=1024,
        shared=ADVANTAGES
        | {"num_envs": 1, "rollout_steps": 1024, "batch_size": 128, "lr": 1e-3}
        | {"max_kl": 0.01, "cg_steps": 15, "damping": 0.1, "backtracks": 10, "backtrack_ratio": 0.8}
        | {"normalize_advantage": True},
        ours=UNNORMALIZED | {"epochs": 10},
        theirs=layers([64, 64]) | {"n_critic_updates": 10, "sub_sampling_factor": 1},
    ),
    "ppo-lstm-cartpole": Throughput(
        script="ppo_lstm",
        env="CartPole-v1",
        peers={"sb3": "sb3_contrib.RecurrentPPO"},
        warm_up=512,
        steps=4096,
        period=256,
        shared=PPO | {"num_envs": 8, "rollout_steps": 32, "batch_size": 256, "epochs": 10},
        # One LSTM for actor and critic, unrolled over the whole rollout. Our heads also see the observation.
        ours=OUR_PPO | {"memory_size": 64, "chunk_steps": 32},
        theirs=layers([64, 64], lstm_hidden_size=64, shared_lstm=True, enable_critic_lstm=False)
        | {"policy": "MlpLstmPolicy"},
        compiles=False,
    ),
    "ppo-pong": Throughput(
        script="ppo",
        env="PongNoFrameskip-v4",
        family="atari",
        peers={"sb3": "stable_baselines3.PPO"},
        warm_up=1024,
        steps=1024,
        period=1024,
        shared=PPO
        | {"num_envs": 8, "rollout_steps": 128, "batch_size": 256, "epochs": 4}
        | {"lr": 2.5e-4, "clip": 0.1, "entropy_coef": 0.01},
        ours=OUR_MLP_PPO | {"hidden": [512], "shared_trunk": True},
        theirs=features(512, share_features_extractor=True),
    ),
    "dqn-pong": Throughput(
        script="dqn",
        env="PongNoFrameskip-v4",
        family="atari",
        peers={"sb3": "stable_baselines3.DQN"},
        warm_up=520,
        steps=640,
        period=4,
        shared=DQN
        | {"buffer_size": 10_000, "learning_starts": 500, "batch_size": 32, "lr": 1e-4, "target_every": 1000},
        ours=OUR_DQN | {"hidden": [512]},
        theirs=features(512),
    ),
    "ppo-minatar": Throughput(  # the sizes of ppo.py's minatar preset
        script="ppo",
        env="MinAtar/Breakout-v0",
        family="minatar",
        peers={"sb3": "stable_baselines3.PPO"},
        warm_up=8192,
        steps=24_576,
        period=8192,
        shared=PPO
        | {"num_envs": 128, "rollout_steps": 64, "batch_size": 1024, "epochs": 4, "entropy_coef": 0.03},
        ours=OUR_MLP_PPO | {"hidden": [64]},
        theirs=features(64, share_features_extractor=False),
    ),
}

PARALLEL = {  # each runs with --parallel-envs and without
    name: Throughput(
        script="ppo",
        env=f"benchmarks.timing.envs:{name.title()}",
        peers={},
        warm_up=512,
        steps=1536,
        period=512,
        shared=PPO | {"num_envs": 8, "rollout_steps": 64, "batch_size": 256, "epochs": 4},
        ours=OUR_MLP_PPO,
        theirs={},
    )
    for name in ("sleeping", "computing")
}


@dataclass(frozen=True)
class AsShipped:
    """A script at its defaults or a preset, on a task that was not used to tune its speed."""

    script: str
    env: str
    preset: str | None = None


DISCRETE = "a2c", "acer", "actor_critic", "dqn", "pqn", "rainbow", "reinforce", "rnd", "sac_discrete", "trpo"
CONTINUOUS = "crossq", "ddpg", "droq", "flashsac", "mrq", "ppo", "sac", "sac_lstm", "td3", "tqc", "xqc"
AS_SHIPPED = {
    **{name: AsShipped(name, "Acrobot-v1") for name in DISCRETE},
    **{name: AsShipped(name, "Hopper-v5") for name in CONTINUOUS},
    "drq": AsShipped("drq", "benchmarks.envs:Chase"),
    **{f"{name}-mujoco": AsShipped(name, "Hopper-v5", "mujoco") for name in ("ppo", "sac", "td3", "trpo")},
    **{f"{name}-minatar": AsShipped(name, "MinAtar/Asterix-v0", "minatar") for name in ("dqn", "pqn")},
}


@dataclass(frozen=True, kw_only=True)
class Solve:
    """Our default flags against Stable-Baselines3 with the settings in hyperparams/ of rl_zoo3 2.9.2."""

    script: str
    env: str
    threshold: float
    eval_every: int  # a whole number of either library's iterations
    zoo_steps: int
    zoo: Settings

    @property
    def algorithm(self) -> str:
        return f"stable_baselines3.{self.script.upper()}"


EVAL_EPISODES = 10

SOLVE = {
    "ppo-pendulum": Solve(
        script="ppo",
        env="Pendulum-v1",
        threshold=-200,
        eval_every=4096,
        zoo_steps=100_000,
        zoo={"n_envs": 4, "n_steps": 1024, "gae_lambda": 0.95, "gamma": 0.9, "n_epochs": 10, "ent_coef": 0.0}
        | {"learning_rate": 1e-3, "clip_range": 0.2, "use_sde": True, "sde_sample_freq": 4},
    ),
    "sac-pendulum": Solve(
        script="sac",
        env="Pendulum-v1",
        threshold=-200,
        eval_every=1000,
        zoo_steps=20_000,
        zoo={"learning_rate": 1e-3},
    ),
    "ppo-cartpole": Solve(
        script="ppo",
        env="CartPole-v1",
        threshold=475,
        eval_every=4096,
        zoo_steps=100_000,
        zoo={"n_envs": 8, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}
        | {"ent_coef": 0.0, "learning_rate": "lin_0.001", "clip_range": "lin_0.2"},
    ),
    "dqn-cartpole": Solve(
        script="dqn",
        env="CartPole-v1",
        threshold=475,
        eval_every=2048,
        zoo_steps=50_000,
        zoo={"learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000, "learning_starts": 1000}
        | {"gamma": 0.99, "target_update_interval": 10, "train_freq": 256, "gradient_steps": 128}
        | {"exploration_fraction": 0.16, "exploration_final_eps": 0.04}
        | layers([256, 256]),
    ),
}
