"""Tiny problems for boosted trees and for reinforcement learning."""

import numpy as np

_random = np.random.default_rng(0)
X, X_VAL = _random.normal(size=(80, 3)), _random.normal(size=(40, 3))
Y, Y_VAL = X[:, 0] + _random.normal(size=80), X_VAL[:, 0] + _random.normal(size=40)


def numbered(values, first=1):
    return list(enumerate(values, first))


def agent(algorithm="PPO", n_envs=2, **settings):
    """Every episode has 5 steps, and those of environment `n` pay n + 1 on each."""
    import gymnasium
    import stable_baselines3
    from stable_baselines3.common.env_util import make_vec_env

    pays = iter(range(1, n_envs + 1))

    def environment():
        pay = next(pays)
        return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1", max_episode_steps=5), lambda _: pay)

    small = {
        "PPO": {"n_steps": 8, "batch_size": 8, "n_epochs": 1},
        "DQN": {"learning_starts": 0, "train_freq": 1, "batch_size": 4, "buffer_size": 100},
    }[algorithm]
    env = make_vec_env(environment, n_envs, seed=0)
    kind = getattr(stable_baselines3, algorithm)
    return kind("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, seed=0, device="cpu", **small | settings)
