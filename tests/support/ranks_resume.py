"""Checkpoints and evaluations on two ranks under torchrun. Each case is a project of its own.

On step ``s`` the ranks log ``s - 1`` and ``s + 1``, so a point is ``s`` only if both have gone into it.
"""

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

import unilog

RANK = int(os.environ.get("RANK", 0))
OFFSET = (-1, 1)[RANK]
SAVED_AT = 4
PARENT_END = 8
LAST = 14


class Case(NamedTuple):
    outcome: str  # continue, rewind, fork, or forward: the journal ends before the checkpoint
    loads: str = "all"  # or "alone": only rank 0 loads, and "late": it does so after rank 1 has logged
    by_id: bool = False
    names_steps: bool = False
    before_group: bool = False

    @property
    def project(self):
        return "-".join(str(field) for field in self)

    @property
    def step(self):
        return {"continue": PARENT_END, "forward": PARENT_END + 2}.get(self.outcome, SAVED_AT)


CASES = [
    *(Case(outcome, before_group=early) for early in (False, True) for outcome in ("continue", "rewind", "fork")),
    Case("fork", "alone"),
    Case("fork", "late", names_steps=True),
    Case("fork", "late", before_group=True),
    Case("continue", "late"),
    Case("rewind", "alone", by_id=True),
    Case("rewind", "late", by_id=True),
    Case("rewind", "late", by_id=True, names_steps=True),
    Case("rewind", "late", by_id=True, names_steps=True, before_group=True),
    Case("forward", "late", by_id=True),
    Case("forward", "alone", names_steps=True),
]


def make_parent(case):
    """In the test's own process."""
    run = unilog.start([], project=case.project, id="parent")
    for step in range(1, PARENT_END + 1):
        run.log({"x": step})
    Path(f"{case.project}.json").write_text(json.dumps({**run.state_dict(), "step": case.step}))
    run.__exit__(None, RuntimeError() if case.outcome == "rewind" and not case.by_id else None, None)


def form_group(name):
    dist.init_process_group("gloo", init_method=Path(f"{name}.group").absolute().as_uri(), rank=RANK, world_size=2)


def note(name, **facts):
    Path(f"{name}.rank{RANK}").write_text(json.dumps(facts))


def resume(case):
    if not case.before_group:
        form_group(case.project)
    with unilog.start([], project=case.project, id="parent" if case.by_id else None) as run:
        state = json.loads(Path(f"{case.project}.json").read_text())
        if case.loads == "all":
            run.load_state_dict(state)
        if case.before_group:
            form_group(case.project)
        if RANK == 0 and case.loads != "all":
            if case.loads == "late":
                dist.barrier()
                time.sleep(0.5)
            run.load_state_dict(state)
        if case.loads == "alone":
            dist.barrier()
        first = case.step if case.loads == "late" else run.step
        for step in range(first + 1, LAST + 1):
            run.log({"x": step + OFFSET}, step=step if case.names_steps else None)
        if RANK == 1 and case.loads == "late":
            dist.barrier()
        dist.barrier()
        note(case.project, id=run.id, dir=str(run.dir))
    dist.barrier()
    dist.destroy_process_group()


def rewind_in_one_process():
    for project, loaders in (("again-all", (0, 1)), ("again-alone", (0,))):
        with unilog.start([], project=project) as run:
            for step in range(1, PARENT_END + 1):
                run.log({"x": step + OFFSET if step <= SAVED_AT else 100})
                if step == SAVED_AT:
                    state = run.state_dict()
            if RANK in loaders:
                run.load_state_dict(state)
            for step in range(SAVED_AT + 1, LAST + 1):
                run.log({"x": step + OFFSET})
                run.log({"x": step + OFFSET}, phase="val")


def evaluate():
    with unilog.start([], project="evaluate") as run:
        for step in range(1, 7):
            run.log({"x": step})
        if RANK == 0:
            with run.evaluation("own"):
                run.log({"x": 7}, phase="test")
        for name, step, value in [(None, None, 10), (None, None, 20), ("ood", None, 30), ("old", 2, 2), ("old", 4, 4)]:
            time.sleep(0.3 * RANK)
            with run.evaluation(name, step=step):
                run.log({"x": value + OFFSET}, phase="test")


def save_on_rank_0():
    """What is on disk when `state_dict` returns, while rank 1 waits in a barrier."""
    for project, loggers in (("save-all", (0, 1)), ("save-alone", (0,))):
        with unilog.start([], project=project) as run:
            for step in range(1, 4) if RANK in loggers else ():
                run.log({"x": step + OFFSET})
            time.sleep(0.3 * RANK)
            if RANK in loggers:
                run.log({"x": 5 + OFFSET}, phase="val")
            dist.barrier()
            if RANK == 0:
                run.state_dict()
                history = unilog.read(run.dir)
                note(project, train=history.scalars("train/x"), val=history.scalars("val/x"))
            dist.barrier()


if __name__ == "__main__":
    for case in CASES:
        resume(case)
    form_group("others")
    rewind_in_one_process()
    evaluate()
    save_on_rank_0()
    dist.barrier()
