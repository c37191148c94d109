"""Seeded loss curves of several shapes. Each is ``(values, trend, spread)``, the spread being that of its noise."""

import numpy as np


def language_model(rng, steps):
    trend = 2.2 + 8.5 * np.arange(1, steps + 1) ** -0.35
    return _noisy(trend, 0.02 * trend, rng.standard_normal(steps))


def gan(rng, steps):
    """It swings, and its noise has a long upper tail."""
    trend = 1.2 + 0.3 * np.sin(np.arange(steps) / 40) + 0.2 * np.sin(np.arange(steps) / 333)
    noise = rng.gamma(4, size=steps)
    return _noisy(trend, np.full(steps, 0.15), (noise - 4) / 2)


def reinforcement(rng, steps):
    """A policy's loss: small, of either sign, wandering, with heavy tails."""
    trend = np.cumsum(rng.standard_normal(steps)) * 2e-5 - 0.01
    return _noisy(trend, np.full(steps, 0.004), rng.standard_t(8, steps) / (8 / 6) ** 0.5)


def warm_up(rng, steps):
    """Flat while the rate rises, and then falling fast."""
    trend = 0.3 + 6 / (1 + np.exp(np.minimum((np.arange(steps) - 400) / 60, 50)))
    return _noisy(trend, 0.03 * trend, rng.standard_normal(steps))


def restarts(rng, steps):
    """Each restart of the rate lifts the loss within some twenty steps."""
    phase = np.arange(steps) % 2_000
    trend = 1 + 0.25 * (1 + np.cos(np.pi * phase / 2_000)) * (1 - np.exp(-phase / 20))
    return _noisy(trend, 0.03 * trend, rng.standard_normal(steps))


def _noisy(trend, spread, noise):
    return trend + spread * noise, trend, spread


SHAPES = [language_model, gan, reinforcement, warm_up, restarts]


def planted(shape, rng, steps, apart=500, size=10):
    """The values, and the indices at which they lie `size` spreads above the trend."""
    values, trend, spread = shape(rng, steps)
    places = np.arange(apart, steps - 50, apart) + rng.integers(-100, 50, len(range(apart, steps - 50, apart)))
    values[places] = trend[places] + size * spread[places]
    return values, places.tolist()
