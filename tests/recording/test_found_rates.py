"""Optimizers that find their own learning rate."""

import prodigyopt
import pytest
import torch
import transformers
from support import known

import unilog


def logged_rates(make, before_update=lambda optimizer: None):
    model = known.Model()
    optimizer = make(model.parameters())
    with unilog.attach(model, [], optimizer=optimizer) as run:
        for _ in range(4):
            before_update(optimizer)
            run.log({"loss": known.update(optimizer, model(torch.ones(1)))})
    return [rate for _, rate in known.curves(run.dir).get("train/effective_lr", [])]


def test_prodigys_rate_is_its_estimate_before_the_update_times_the_given_rate():
    used = []
    found = logged_rates(
        lambda weights: prodigyopt.Prodigy(weights, lr=0.5), lambda one: used.append(one.param_groups[0]["d"] / 2)
    )
    assert found == used and used[0] < used[-1]


def test_adafactors_relative_rate():
    warming = logged_rates(lambda weights: transformers.Adafactor(weights, warmup_init=True))
    assert warming == pytest.approx([1e-6, 2e-6, 3e-6, 4e-6])
    assert logged_rates(lambda weights: torch.optim.Adafactor(weights, 0.6)) == pytest.approx([0.6, 0.6, 3**-0.5, 0.5])


def test_an_optimizer_that_takes_the_given_rate_has_no_other():
    assert logged_rates(lambda weights: transformers.Adafactor(weights, 0.1, relative_step=False)) == []
    assert logged_rates(torch.optim.Adam) == []
