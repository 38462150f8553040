"""Whole programs in plain NumPy, as their authors would write them. None knows about llgrad."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def heat(initial, steps=50, alpha=0.2):
    """Diffusion on a plate with one hot edge, one cold edge and two insulated ones."""
    u = initial.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] += alpha * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )
        u[0, :] = 1.0
        u[-1, :] = 0.0
        u[:, 0] = u[:, 1]
        u[:, -1] = u[:, -2]
    return u


def laplacian(u):
    out = np.zeros_like(u)
    out[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
    return out


def wave(initial, speed, steps=50, dt=0.3):
    """Leapfrog steps through a medium of varying speed, with a source in the middle."""
    previous, current = initial.copy(), initial.copy()
    rows, columns = initial.shape
    for step in range(steps):
        following = 2 * current - previous + (speed * dt) ** 2 * laplacian(current)
        following[rows // 2, columns // 2] += np.sin(0.2 * step)
        previous, current = current, following
    return current


def accelerations(positions, masses, softening=0.1):
    offsets = positions[np.newaxis, :, :] - positions[:, np.newaxis, :]
    inverse_cubes = (np.sum(offsets**2, axis=-1) + softening**2) ** -1.5
    return np.sum(offsets * (masses * inverse_cubes)[:, :, np.newaxis], axis=1)


def nbody(positions, velocities, masses, steps=5, dt=1e-3):
    positions, velocities = positions.copy(), velocities.copy()
    pull = accelerations(positions, masses)
    for _ in range(steps):
        velocities += pull * dt / 2
        positions += velocities * dt
        pull = accelerations(positions, masses)
        velocities += pull * dt / 2
    return positions, velocities


def kmeans(points, clusters=8, iterations=5):
    centres = points[:clusters].copy()
    for _ in range(iterations):
        distances = np.linalg.norm(points[:, None, :] - centres[None, :, :], axis=2)
        labels = np.argmin(distances, axis=1)
        centres = np.array([points[labels == k].mean(axis=0) for k in range(clusters)])
    return centres, labels


def haversine(starts, ends):
    """Kilometres between places, each a row of latitude and longitude."""
    lat1, lon1 = np.radians(starts[:, 0]), np.radians(starts[:, 1])
    lat2, lon2 = np.radians(ends[:, 0]), np.radians(ends[:, 1])
    a = (
        np.sin((lat2 - lat1) / 2) ** 2
        + np.cos(lat1) * np.cos(lat2) * np.sin((lon2 - lon1) / 2) ** 2
    )
    return 2 * 6371.0 * np.arcsin(np.sqrt(a))


def filtered(image, kernel):
    margin = len(kernel) // 2
    padded = np.pad(image, margin, mode="edge")
    out = np.zeros_like(image)
    for i in range(kernel.shape[0]):
        for j in range(kernel.shape[1]):
            out += kernel[i, j] * padded[i : i + image.shape[0], j : j + image.shape[1]]
    return out


def edges(photo):
    """Sobel edges of a blurred colour image."""
    grey = photo @ np.array([0.299, 0.587, 0.114])
    bell = np.exp(-0.5 * np.arange(-2, 3) ** 2)
    smooth = filtered(grey, np.outer(bell, bell) / bell.sum() ** 2)
    sobel = np.array([[-1.0, 0.0, 1.0], [-2.0, 0.0, 2.0], [-1.0, 0.0, 1.0]])
    strength = np.hypot(filtered(smooth, sobel), filtered(smooth, sobel.T))
    return strength / strength.max()


def tone_map(photo, gamma=2.2):
    """Stretch each channel of an 8-bit image, darken its corners and correct its gamma."""
    image = photo.astype(np.uint8).astype(np.float32) / 255
    darkest, brightest = image.min(axis=(0, 1)), image.max(axis=(0, 1))
    image = (image - darkest) / (brightest - darkest)
    y, x = np.ogrid[-1 : 1 : image.shape[0] * 1j, -1 : 1 : image.shape[1] * 1j]
    image *= np.exp(-0.4 * (x**2 + y**2))[..., None]
    return np.clip(image, 0, 1) ** (1 / gamma)


def asian_option(shocks, spot=100.0, strike=105.0, rate=0.03, volatility=0.25):
    """A Monte Carlo price and its standard error, from a row of normal draws for each path."""
    dt = 1 / shocks.shape[1]
    returns = (rate - 0.5 * volatility**2) * dt + volatility * np.sqrt(dt) * shocks
    paths = spot * np.exp(np.cumsum(returns, axis=1))
    payoffs = np.exp(-rate) * np.maximum(paths.mean(axis=1) - strike, 0)
    return payoffs.mean(), payoffs.std(ddof=1) / np.sqrt(len(payoffs))


def poisson(source, tolerance=3e-3):
    """Jacobi's iteration, until it settles."""
    u = np.zeros_like(source)
    error = np.inf
    while error > tolerance:
        new = u.copy()
        new[1:-1, 1:-1] = 0.25 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] + source[1:-1, 1:-1]
        )
        error = np.linalg.norm(new - u) / np.linalg.norm(new)
        u = new
    return u


def conjugate_gradient(b, tolerance=1e-8):
    """Solves a screened Poisson equation on a periodic grid."""

    def operator(x):
        return 4.5 * x - sum(np.roll(x, shift, axis) for shift in (-1, 1) for axis in (0, 1))

    x, residual = np.zeros_like(b), b.copy()
    direction, size = residual.copy(), np.vdot(residual, residual)
    for _ in range(1000):
        image = operator(direction)
        step = size / np.vdot(direction, image)
        x += step * direction
        residual -= step * image
        size, last = np.vdot(residual, residual), size
        if np.sqrt(size) < tolerance:
            break
        direction = residual + size / last * direction
    return x


def logistic_regression(features, labels, weights, penalty=1e-3):
    """The loss and its gradient."""
    p = 1 / (1 + np.exp(-(features @ weights)))
    loss = -np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p))
    gradient = features.T @ (p - labels) / len(labels)
    return loss + penalty / 2 * weights @ weights, gradient + penalty * weights


def softmax_regression(features, labels, classes=10, epochs=10, rate=0.5):
    count, width = features.shape
    weights, bias = np.zeros((width, classes)), np.zeros(classes)
    for _ in range(epochs):
        scores = features @ weights + bias
        scores -= scores.max(axis=1, keepdims=True)
        p = np.exp(scores)
        p /= p.sum(axis=1, keepdims=True)
        p[np.arange(count), labels] -= 1
        weights -= rate * features.T @ p / count
        bias -= rate * p.mean(axis=0)
    return weights, bias


def mandelbrot(real, imaginary, iterations=40):
    cx, cy = np.meshgrid(real, imaginary)
    x, y = np.zeros_like(cx), np.zeros_like(cy)
    counts = np.zeros(cx.shape, dtype=int)
    for _ in range(iterations):
        alive = x**2 + y**2 <= 4
        x[alive], y[alive] = (
            x[alive] ** 2 - y[alive] ** 2 + cx[alive],
            2 * x[alive] * y[alive] + cy[alive],
        )
        counts[alive] += 1
    return counts


def life(noise, generations=20):
    board = (noise > 0.5).astype(np.uint8)
    for _ in range(generations):
        neighbours = sum(
            np.roll(np.roll(board, i, axis=0), j, axis=1)
            for i in (-1, 0, 1)
            for j in (-1, 0, 1)
            if i or j
        )
        board = ((neighbours == 3) | (board == 1) & (neighbours == 2)).astype(np.uint8)
    return board


DIRECTIONS = np.array([(x, y) for x in (0, 1, -1) for y in (0, 1, -1)])
SHARES = np.array([16, 4, 4, 4, 1, 1, 4, 1, 1]) / 36
OPPOSITE = [0, 2, 1, 6, 8, 7, 3, 5, 4]


def lattice_boltzmann(populations, steps=10, tau=0.6):
    """Flow past a cylinder, on a lattice with nine velocities."""
    f = populations * SHARES[:, None, None]
    _, rows, columns = f.shape
    y, x = np.indices((rows, columns))
    cylinder = (x - columns / 4) ** 2 + (y - rows / 2) ** 2 < (rows / 8) ** 2
    for _ in range(steps):
        density = f.sum(axis=0)
        ux = np.tensordot(DIRECTIONS[:, 0], f, axes=1) / density
        uy = np.tensordot(DIRECTIONS[:, 1], f, axes=1) / density
        balanced = np.empty_like(f)
        for i, (cx, cy) in enumerate(DIRECTIONS):
            along = 3 * (cx * ux + cy * uy)
            balanced[i] = SHARES[i] * density * (1 + along + along**2 / 2 - 1.5 * (ux**2 + uy**2))
        f = np.where(cylinder, f[OPPOSITE], f - (f - balanced) / tau)
        for i, (cx, cy) in enumerate(DIRECTIONS):
            f[i] = np.roll(f[i], (cy, cx), axis=(0, 1))
    return f


def pairwise_distances(a, b):
    return np.sqrt(((a[:, None, :] - b[None, :, :]) ** 2).sum(axis=-1))


def rolling_statistics(prices, window=30):
    """Each return's z-score within its window, and the worst drawdown."""
    returns = np.diff(np.log(prices))
    windows = sliding_window_view(returns, window)
    scores = (returns[window - 1 :] - windows.mean(axis=1)) / windows.std(axis=1)
    return scores, np.max(1 - prices / np.maximum.accumulate(prices))


def radial_profile(image, bins=200):
    """The mean brightness in each ring around the centre."""
    y, x = np.indices(image.shape)
    radius = np.hypot(x - image.shape[1] / 2, y - image.shape[0] / 2)
    ring = np.minimum((radius / radius.max() * bins).astype(int), bins - 1).ravel()
    return np.bincount(ring, image.ravel(), bins) / np.bincount(ring, minlength=bins)


def gaussian_mixture(samples, components=5, iterations=5):
    """Expectation maximization, in one dimension."""
    means, variances = np.linspace(-2, 2, components), np.ones(components)
    shares = np.full(components, 1 / components)
    for _ in range(iterations):
        density = np.exp(-((samples[:, None] - means) ** 2) / (2 * variances))
        belief = shares * density / np.sqrt(2 * np.pi * variances)
        belief /= belief.sum(axis=1, keepdims=True)
        totals = belief.sum(axis=0)
        means = samples @ belief / totals
        variances = (belief * (samples[:, None] - means) ** 2).sum(axis=0) / totals
        shares = totals / len(samples)
    return shares, means, variances


def lorenz(starts, steps=20, dt=0.01):
    """Runge-Kutta steps of an ensemble, with a row for each member."""

    def slope(state):
        x, y, z = state.T
        return np.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], axis=1)

    state = starts
    for _ in range(steps):
        k1 = slope(state)
        k2 = slope(state + dt / 2 * k1)
        k3 = slope(state + dt / 2 * k2)
        k4 = slope(state + dt * k3)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return state
