"""Fit a Kalman filter's parameters by maximum likelihood, and give their standard errors.

The filter is a plain NumPy loop. llgrad compiles it with its first and second derivatives, in a
time that doesn't depend on the number of steps.

    python examples/fit_kalman.py --steps 20000
"""

import argparse
import time

import numpy as np
from scipy.optimize import minimize

import llgrad

NAMES = ("drag", "gusts", "sensor noise")
TRUE_VALUES = np.array([0.05, 0.3, 2.0])
OBSERVED = np.eye(2, 4)  # the state is a position and a velocity in a plane


def motion(drag):
    return np.diag(np.array([1, 1, 1 - drag, 1 - drag])) + np.eye(4, k=2)


def simulate(steps, rng):
    drag, gusts, noise = TRUE_VALUES
    state, sightings = np.zeros(4), np.empty((steps, 2))
    for step in range(steps):
        state = motion(drag) @ state
        state[2:] += gusts * rng.standard_normal(2)
        sightings[step] = OBSERVED @ state + noise * rng.standard_normal(2)
    sightings[rng.random(steps) < 0.1] = np.nan  # the sensor misses some
    return sightings


def misfit(logs, sightings):
    """The negative log-likelihood, up to a constant, for the logarithms of the parameters."""
    drag, gusts, noise = np.exp(logs)
    move, stir = motion(drag), gusts**2 * np.diag([0.0, 0.0, 1.0, 1.0])
    state, covariance, total = np.zeros(4), np.eye(4), 0.0
    for sighting in sightings:
        state, covariance = move @ state, move @ covariance @ move.T + stir
        if np.isnan(sighting[0]):
            continue
        surprise = sighting - OBSERVED @ state
        spread = OBSERVED @ covariance @ OBSERVED.T + noise**2 * np.eye(2)
        weight = np.linalg.inv(spread)
        gain = covariance @ OBSERVED.T @ weight
        state, covariance = state + gain @ surprise, covariance - gain @ OBSERVED @ covariance
        total += (surprise @ weight @ surprise + np.log(np.linalg.det(spread))) / 2
    return total


def fit(sightings):
    """The estimates, their standard errors, and how many gradients that took."""
    start = np.log([0.2, 1.0, 1.0])
    best = minimize(llgrad.value_and_grad(misfit), start, (sightings,), "L-BFGS-B", jac=True)
    information = llgrad.hessian(misfit)(best.x, sightings)
    values = np.exp(best.x)
    return values, values * np.sqrt(np.diag(np.linalg.inv(information))), best.nfev


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 100:
        parser.error("--steps must be at least 100")
    sightings = simulate(options.steps, np.random.default_rng(options.seed))

    start = time.perf_counter()
    values, errors, count = fit(sightings)
    print(f"{count} gradients and a Hessian, with compiling: {time.perf_counter() - start:.1f} s")
    for name, value, error, true in zip(NAMES, values, errors, TRUE_VALUES):
        print(f"{name:>12} = {value:.4f} ± {error:.4f}, and truly {true}")

    start = time.perf_counter()
    misfit(np.log(values), sightings)
    print(f"one run of the filter in NumPy, with no gradient: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
