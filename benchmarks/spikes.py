"""What `spikes=True` costs a model of 400 tensors, and how often its detector errs on seeded curves."""

import sys
import time
from pathlib import Path

from timing import Row, child, interleaved, medians

STEPS, ROUNDS, SEEDS = 40, 9, 10


def cost():
    """Seconds of the whole process's CPU for a step, and the megabytes by which 2,000 more steps grow the process."""
    import psutil
    import torch

    import unilog

    model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(200)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    batch = torch.randn(16, 128)

    def train(run, steps, clips=False):
        for step in range(steps):
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            if clips:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            run.remember({"batch": step})
            run.log({"loss": loss})
        run.flush()

    def timed(spikes=False, clips=False):
        with unilog.attach(model, optimizer=optimizer, backends=[], capture=[], spikes=spikes) as run:
            train(run, 3, clips)
            began = time.process_time()
            train(run, STEPS, clips)
            return (time.process_time() - began) / STEPS

    contenders = {"off": timed, "on": lambda: timed(spikes=True), "clips": lambda: timed(clips=True)}
    found = medians(interleaved(contenders, ROUNDS))
    with unilog.attach(model, optimizer=optimizer, backends=[], capture=[], spikes=True) as run:
        train(run, 200)
        before = psutil.Process().memory_info().rss
        train(run, 2_000)
        return found, (psutil.Process().memory_info().rss - before) / 1e6


def errors():
    """For each shape: spikes planted, those missed, and false alarms in 100,000 steps without any."""
    import numpy as np

    from unilog.journal.curves.spikes import spikes_in

    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import spiky

    found = {}
    for shape in spiky.SHAPES:
        planted = missed = false = 0
        for seed in range(100, 100 + SEEDS):
            random = np.random.default_rng(seed)
            false += len(list(spikes_in("loss", shape(random, 100_000)[0].tolist())))
            values, places = spiky.planted(shape, random, 20_000)
            planted += len(places)
            missed += len(set(places) - {index for index, _ in spikes_in("loss", values.tolist())})
        found[shape.__name__] = (planted, missed, false / SEEDS)
    return found


def rows():
    spent, grown = child(cost)
    added, clipping = spent["on"] - spent["off"], spent["clips"] - spent["off"]
    result = f"{added * 1e3:.1f} ms on a step of {spent['off'] * 1e3:.0f} ms: {added / clipping:.1f} times one `clip_grad_norm_`"
    yield Row("`spikes=True`, 400 tensors", result, "2 times", added <= 2 * clipping)
    yield Row("Its memory, over 2,000 more steps", f"{grown:+.1f} MB", "flat", grown < 5)
    for name, (planted, missed, false) in child(errors).items():
        result = f"{missed} of {planted} missed; {false:.1f} false alarms in 100,000 steps"
        yield Row(f"Spikes of ten spreads: {name.replace('_', ' ')}", result, "0; under 1", not missed and false < 1)
