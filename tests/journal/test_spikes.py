import math

import numpy as np
import pytest
from support import spiky

from unilog.journal.curves.spikes import spikes_in


def found(values, name="train/loss"):
    return [index for index, _ in spikes_in(name, list(values))]


@pytest.mark.parametrize("shape", spiky.SHAPES)
def test_planted_spikes_are_found_and_nothing_else(shape):
    values, places = spiky.planted(shape, np.random.default_rng(1), 15_000, apart=1_500)
    assert found(values) == places


@pytest.mark.parametrize("place", range(450, 701, 50))
def test_a_spike_is_found_while_the_noise_shrinks_with_a_steeply_falling_loss(place):
    values, trend, spread = spiky.warm_up(np.random.default_rng(place), 1_000)
    values[place] = trend[place] + 10 * spread[place]
    assert found(values) == [place]


def test_noise_that_keeps_its_size_while_the_loss_falls_raises_no_alarm():
    random = np.random.default_rng(0)
    _, trend, _ = spiky.warm_up(random, 2_000)
    assert [found(trend + 0.05 * random.standard_normal(2_000)) for _ in range(10)] == [[]] * 10


def test_spikes_that_recur_do_not_become_the_usual_noise():
    values, places = spiky.planted(spiky.reinforcement, np.random.default_rng(2), 20_000, apart=300)
    assert len(set(places) - set(found(values))) <= 2


@pytest.mark.parametrize("factor", [1e-12, -1, 1e12])
def test_scale_and_sign_do_not_matter(factor):
    values, places = spiky.planted(spiky.language_model, np.random.default_rng(0), 3_000)
    assert found(values * factor, "reward") == places


def noise(count=600):
    return 2 + 0.01 * np.random.default_rng(0).standard_normal(count)


def test_an_event_of_many_steps_is_one():
    values = noise()
    values[200:230] += 50 * 0.7 ** np.arange(30)
    values[400:] += 7
    assert found(values) == [200, 400]


def test_only_the_first_value_that_is_not_finite_counts():
    values = noise()
    values[300:] = math.nan
    ((index, usual),) = spikes_in("loss", values)
    assert (index, round(usual, 1)) == (300, 2)


def test_a_loss_that_drops_is_no_incident_but_a_reward_that_does_is():
    values = noise()
    values[300:] -= 1
    assert (found(values), found(values, "reward")) == ([], [300])


def test_a_curve_without_noise_has_no_spike_until_it_jumps():
    values = 5 * 0.99 ** np.arange(1_000)
    assert found(values) == found(np.ones(100)) == []
    values[700] = 1
    assert found(values) == [700]
