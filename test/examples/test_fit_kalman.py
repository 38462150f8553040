"""The fit finds the parameters that made the data, within its own standard errors."""

import numpy as np

from examples import fit_kalman
from llgrad.engine.counters import counters


def test_the_estimates_are_near_the_true_values():
    sightings, before = fit_kalman.simulate(5000, np.random.default_rng(0)), counters.kernels_run
    values, errors, count = fit_kalman.fit(sightings)
    assert np.all(abs(values - fit_kalman.TRUE_VALUES) < 3 * errors)
    assert np.all(errors < values / 5)
    assert counters.kernels_run - before <= count + 1  # each call is one routine
