"""PPO balances a pole. It is written for torch's SummaryWriter, and only the import is changed.

Run it as it is for TensorBoard, or with UNILOG_BACKENDS=mlflow,tensorboard.
"""

import argparse
import math
import random

import torch
from torch import nn

from unilog.compat import SummaryWriter


class CartPole:
    def __init__(self):
        self.reset()

    def reset(self):
        self.state = [random.uniform(-0.05, 0.05) for _ in range(4)]
        self.angles = []

    def step(self, action):
        """Returns whether the episode is over. Each step earns 1."""
        x, speed, angle, spin = self.state
        push = ((10 if action else -10) + 0.05 * spin**2 * math.sin(angle)) / 1.1
        turn = (9.8 * math.sin(angle) - push * math.cos(angle)) / (2 / 3 - math.cos(angle) ** 2 / 22)
        rates = [speed, push - turn * math.cos(angle) / 22, spin, turn]
        self.state = [value + 0.02 * rate for value, rate in zip(self.state, rates, strict=True)]
        self.angles.append(angle)
        return abs(x) > 2.4 or abs(angle) > 0.21 or len(self.angles) == 200

    def picture(self):
        """The pole's angle over the episode."""
        canvas = torch.zeros(1, 50, 200)
        for time, angle in enumerate(self.angles):
            canvas[0, min(max(round(25 + 100 * angle), 0), 49), time] = 1
        return canvas


def network(outputs):
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, outputs))


def advantages_of(values, ends):
    advantages = torch.zeros(len(ends))
    later = 0.0
    for t in reversed(range(len(ends))):
        later = 1 - values[t] + (0 if ends[t] else 0.98 * (values[t + 1] + 0.9 * later))
        advantages[t] = later
    return advantages


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--rollout", type=int, default=512)
    parser.add_argument("--lr", type=float, default=5e-3)
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    env = CartPole()
    actor = network(2)
    critic = network(1)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], args.lr)

    writer = SummaryWriter("runs/cartpole")
    rows = "\n".join(f"|{name}|{value}|" for name, value in vars(args).items())
    writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{rows}")
    writer.add_graph(actor, torch.zeros(1, 4))
    global_step = 0
    best = 0
    for update in range(args.updates):
        states, actions, ends = [], [], []
        with torch.no_grad():
            for _ in range(args.rollout):
                global_step += 1
                states.append(env.state)
                actions.append(actor(torch.tensor(env.state)).softmax(0).multinomial(1).item())
                ends.append(env.step(actions[-1]))
                if ends[-1]:
                    writer.add_scalar("charts/episodic_return", len(env.angles), global_step)
                    if len(env.angles) > best:
                        best = len(env.angles)
                        writer.add_image("longest episode", env.picture(), global_step)
                    env.reset()
            values = critic(torch.tensor([*states, env.state]))[:, 0]
            states = torch.tensor(states)
            actions = torch.tensor(actions)
            before = torch.distributions.Categorical(logits=actor(states)).log_prob(actions)
            advantages = advantages_of(values, ends)
            returns = advantages + values[:-1]
            scaled = (advantages - advantages.mean()) / advantages.std()

        for _ in range(10):
            policy = torch.distributions.Categorical(logits=actor(states))
            ratio = (policy.log_prob(actions) - before).exp()
            policy_loss = -torch.min(ratio * scaled, ratio.clamp(0.8, 1.2) * scaled).mean()
            value_loss = (critic(states)[:, 0] - returns).square().mean()
            optimizer.zero_grad()
            (policy_loss + value_loss).backward()
            optimizer.step()

        writer.add_scalar("losses/policy_loss", policy_loss.item(), global_step)
        writer.add_scalar("losses/value_loss", value_loss, global_step)
        writer.add_scalars("actions", {"left": 1 - actions.float().mean(), "right": actions.float().mean()}, update)
        writer.add_histogram("advantages", advantages, global_step)

    writer.add_hparams(vars(args), {"hparam/best_return": best})
    writer.close()
