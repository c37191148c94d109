"""Stable-Baselines3, against its own logger."""

import base64
import copy
import json
import pickle
import zipfile
from collections import defaultdict

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.logger import HParam, Image, KVWriter, Logger
from support import known, stores
from support.learners import agent

import unilog
from unilog.frameworks.stable_baselines3 import UnilogCallback


class Dumps(KVWriter):
    """What the library's own writers get."""

    def __init__(self, model):
        self.curves = defaultdict(list)
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        for key, value in key_values.items():
            if "tensorboard" not in key_excluded[key]:
                self.curves[key].append((step, float(value)))


class OnStep(BaseCallback):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def _on_step(self):
        self.act(self)
        return True


def steps(curve):
    return [step for step, _ in curve]


def test_ppo_has_the_loggers_values_with_each_update_on_its_own_step(warnings):
    dumps = Dumps(model := agent())
    with unilog.attach(model, "csv") as run:
        model.learn(48)
    curves = known.curves(run.dir)
    assert {"train/loss", "rollout/ep_rew_mean"} < dumps.curves.keys()
    for name, dumped in dumps.curves.items():
        if name.startswith("train/"):  # dumped a rollout late, and the last one never
            dumped = [*((step - 16, value) for step, value in dumped), (48, model.logger.name_to_value[name])]
        known.assert_curves(curves, {name: dumped})
    assert curves["train/n_updates"] == [(16, 1), (32, 2), (48, 3)] and "time/total_timesteps" not in curves
    history = unilog.read(run.dir)
    wanted = {"model.name": "PPO", "model.n_steps": 8, "model.clip_range": 0.2, "env.id": "CartPole-v1"}
    assert wanted.items() <= history.hparams.items()
    assert (history.status, history.step, warnings()) == ("finished", 48, [])


def test_episodes_that_end_on_one_step_are_all_kept():
    with unilog.attach(model := agent(n_envs=3), "csv") as run:
        model.learn(48)
    wanted = [(step, total) for step in (15, 30, 45) for total in (5, 10, 15)]
    assert unilog.read(run.dir).scalars("episode/return") == wanted
    assert unilog.read(run.dir).scalars("episode/length") == [(step, 5) for step, _ in wanted]
    assert stores.csv_scalars(run.dir)["episode/return"] == wanted


def test_no_update_of_dqn_is_lost_between_dumps():
    dumps = Dumps(model := agent("DQN", n_envs=1))
    with (callback := UnilogCallback("csv")).run as run:
        model.learn(45, callback)
    losses = known.curves(run.dir)["train/loss"]
    assert steps(losses) == list(range(1, 46))
    assert dumps.curves["train/loss"] == [(step, pytest.approx(dict(losses)[step - 1])) for step in (20, 40)]


@pytest.mark.parametrize("reset", [True, False])
def test_a_second_learn_goes_on_along_the_axis(reset):
    with unilog.attach(model := agent(), "csv") as run:
        model.learn(32)
        model.learn(16, reset_num_timesteps=reset)
    assert steps(known.curves(run.dir)["train/loss"]) == [16, 32, 48]


def test_an_evaluation_lands_on_its_step_even_if_its_callback_comes_first():
    evaluation = EvalCallback(agent(n_envs=1).get_env(), n_eval_episodes=1, eval_freq=6, verbose=0)
    with (callback := UnilogCallback("csv")).run as run:
        agent().learn(32, [evaluation, callback])
    assert known.curves(run.dir)["val/mean_reward"] == [(12, 5), (24, 5)]


def test_what_a_users_callback_records_is_kept(warnings):
    def record(callback):
        logger = callback.logger
        logger.record_mean("mine/mean", callback.n_calls)
        if callback.n_calls == 2:
            logger.record("mine/picture", Image(np.zeros((4, 6, 3), np.uint8), "HWC"), exclude="stdout")
            logger.record("mine/spread", np.arange(5.0))
            logger.record("mine/note", "hello")
            logger.record("hparams", HParam({"mine": 1}, {"mine/mean": 0}))

    with unilog.attach(model := agent(), "csv", watch={"what": "weights", "every": 16}) as run:
        model.learn(32, OnStep(record))
    history = unilog.read(run.dir)
    assert history.scalars("mine/mean") == [(16, pytest.approx(4.5)), (32, pytest.approx(12.5))]
    assert [steps(history.media(f"mine/{name}")) for name in ("picture", "spread", "note")] == [[4]] * 3
    assert steps(history.media("weights/action_net.weight")) == [16, 32]
    assert (history.hparams["mine"], warnings()) == (1, [])


def test_a_saved_model_needs_no_unilog_and_continues_its_run():
    with unilog.attach(model := agent(), "csv") as run:
        model.learn(32)
        model.save("model")
    entries = json.loads(zipfile.ZipFile("model.zip").read("data")).values()
    pickles = [base64.b64decode(one[":serialized:"]) for one in entries if isinstance(one, dict) and ":type:" in one]
    assert pickles and not any(b"unilog" in one for one in pickles)
    loaded = PPO.load("model", agent().get_env())
    with unilog.attach(loaded, "csv") as again:
        loaded.learn(16, reset_num_timesteps=False)
    assert again.id == run.id and steps(known.curves(run.dir)["train/loss"]) == [16, 32, 48]


def test_an_earlier_checkpoint_forks_a_finished_run_and_a_reset_starts_a_new_one():
    with unilog.attach(model := agent(), "csv") as run:
        model.learn(48, CheckpointCallback(10, "."))
    found = []
    for reset in (False, True):
        with unilog.attach(loaded := PPO.load("rl_model_20_steps", agent().get_env()), "csv") as later:
            loaded.learn(16, reset_num_timesteps=reset)
        found.append((unilog.read(later.dir).parent, steps(known.curves(later.dir)["train/loss"])))
    assert found == [((run.id, 20), [16, 36]), (None, [16])]
    assert steps(known.curves(run.dir)["train/loss"]) == [16, 32, 48]


def test_a_deep_copy_trains_itself():
    with unilog.attach(model := agent(), "csv"):
        twin = copy.deepcopy(model).learn(16)
    assert (twin.num_timesteps, model.num_timesteps) == (16, 0)


def test_an_error_fails_the_run_and_keeps_its_values():
    run = unilog.attach(model := agent(), "csv")
    with pytest.raises(ZeroDivisionError):
        model.learn(48, lambda variables, _: 1 / (model.num_timesteps - 20) != 0)
    run.close()
    history = unilog.read(run.dir)
    assert (history.status, history.step, steps(history.scalars("train/loss"))) == ("failed", 20, [16])


def test_one_callback_gives_each_model_a_run():
    callback, folders = UnilogCallback("csv"), []
    for total in (16, 32):
        agent().learn(total, callback)
        folders.append(callback.run.dir)
    callback.run.close()
    assert [(run.step, run.status) for run in map(unilog.read, folders)] == [(16, "finished"), (32, "finished")]


def test_an_environment_that_reports_no_episodes_gets_a_warning(warnings):
    env = agent().get_env()
    env.envs = [monitor.env for monitor in env.envs]
    with unilog.attach(model := PPO("MlpPolicy", env, n_steps=4, batch_size=8, n_epochs=1), "csv"):
        model.learn(8)
    assert ["VecMonitor" in text for text in warnings()] == [True]


def test_each_evaluation_callback_has_series_of_its_own():
    checks = [EvalCallback(agent(n_envs=1).get_env(), n_eval_episodes=1, eval_freq=8, verbose=0) for _ in range(2)]
    with unilog.attach(model := agent(), []) as run:
        model.learn(16, checks)
    found = known.curves(run.dir)
    assert found["val/mean_reward"] == found["val/env2/mean_reward"] == [(16, 5)]


def test_two_evaluations_that_are_dumped_on_one_step_do_not_merge():
    def evaluate(callback):
        for score in (1.0, 9.0) if callback.n_calls == 1 else ():
            callback.logger.record("eval/score", score)
            callback.logger.dump()

    with unilog.attach(model := agent(), []) as run:
        model.learn(16, OnStep(evaluate))
    assert known.curves(run.dir)["val/score"] == [(2, 1), (2, 9)]


def test_a_model_that_has_learnt_pickles_without_unilog_and_its_copy_logs_nothing():
    pytest.importorskip("stable_baselines3", "2.7")  # before that, no model can be pickled
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=4, batch_size=4, n_epochs=1, device="cpu")
    with unilog.attach(model, []) as run:
        saved = pickle.dumps(model.learn(4))
        (twin := pickle.loads(saved)).logger.record("mine", 1.0)
        assert twin.logger.name_to_value["mine"] == 1
    assert b"unilog." not in saved and "mine" not in unilog.read(run.dir).names


def test_the_evaluators_best_model_and_the_last_checkpoint_are_kept(warnings):
    evaluator = EvalCallback(agent(n_envs=1).get_env(), eval_freq=8, n_eval_episodes=1, best_model_save_path="best")
    with unilog.attach(model := agent(), [], checkpoints=["best", "last"]) as run:
        model.learn(48, [evaluator, CheckpointCallback(12, "saved")])
    history = unilog.read(run.dir)
    ((best_step, best),), ((last_step, last),) = history.media("checkpoints/best"), history.media("checkpoints/last")
    assert (best_step, last_step) == (16, 48)  # every evaluation gives the same reward
    assert (PPO.load(best.path).num_timesteps, PPO.load(last.path).num_timesteps) == (16, 48)
    assert history.scalars("best/val/mean_reward")[-1] == (48, 5) and not warnings()


def test_a_monitors_info_keywords_are_series():
    import gymnasium
    from stable_baselines3.common.monitor import Monitor

    class Succeeds(gymnasium.Wrapper):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {**info, "is_success": True, "level": "easy"}

    env = Monitor(Succeeds(gymnasium.make("CartPole-v1", max_episode_steps=5)), info_keywords=("is_success", "level"))
    with unilog.attach(model := PPO("MlpPolicy", env, n_steps=10, batch_size=10, n_epochs=1, device="cpu"), []) as run:
        model.learn(10)
    assert unilog.read(run.dir).scalars("episode/is_success") == [(5, 1), (10, 1)]
