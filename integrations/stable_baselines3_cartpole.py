"""PPO balances a pole in four environments. Each of `--epochs` stands for a rollout of 512 steps."""

import digits
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import unilog

if __name__ == "__main__":
    args = digits.arguments("ppo")
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 4), args.lr, n_steps=128, batch_size=256, seed=0, device="cpu")
    run = unilog.attach(model, args.backends, project="cartpole", name=args.name)
    model.learn(512 * args.epochs)
