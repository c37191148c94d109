"""A bare torch module: a plain loop, with its hyperparameters, learning rates and probes found unasked."""

from __future__ import annotations

from unilog.driver import Driver


def hook(model: object, driver: Driver, optimizer: object = None) -> None:
    driver.follow(model, optimizer)
    driver.start()
