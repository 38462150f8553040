"""Scientific programs in plain NumPy and SciPy, each with a function that makes its arguments."""

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy import ndimage, special


def rng(seed=0):
    return np.random.default_rng(seed)


def navier_stokes(w, nu, dt, steps):
    """Vorticity in two dimensions: pseudo-spectral, with midpoint steps."""
    n = w.shape[0]
    kx = np.fft.fftfreq(n, 1 / n)[:, None]
    ky = np.fft.rfftfreq(n, 1 / n)[None, :]
    k2 = kx**2 + ky**2
    inv = np.where(k2 > 0, 1 / np.maximum(k2, 1), 0.0)
    dealias = (np.abs(kx) < n / 3) & (np.abs(ky) < n / 3)

    def rhs(wh):
        psi = wh * inv
        u, v = np.fft.irfft2(1j * ky * psi), np.fft.irfft2(-1j * kx * psi)
        wx, wy = np.fft.irfft2(1j * kx * wh), np.fft.irfft2(1j * ky * wh)
        return -np.fft.rfft2(u * wx + v * wy) * dealias - nu * k2 * wh

    wh = np.fft.rfft2(w)
    for _ in range(steps):
        wh = wh + dt * rhs(wh + 0.5 * dt * rhs(wh))
    return np.fft.irfft2(wh)


def kalman(zs, F, H, Q, R):
    """Filtered states, and the log-likelihood."""
    x, P = np.zeros(4), np.eye(4)
    xs, loglik = np.empty((len(zs), 4)), 0.0
    for t, z in enumerate(zs):
        x, P = F @ x, F @ P @ F.T + Q
        y, S = z - H @ x, H @ P @ H.T + R
        K = P @ H.T @ np.linalg.inv(S)
        x, P = x + K @ y, (np.eye(4) - K @ H) @ P
        loglik -= 0.5 * (y @ np.linalg.solve(S, y) + np.log(np.linalg.det(S)))
        xs[t] = x
    return xs, loglik


def kalman_args(seed=0):
    F = np.eye(4) + np.eye(4, k=2)
    return rng(seed).normal(size=(1000, 2)).cumsum(0), F, np.eye(2, 4), 0.01 * np.eye(4), np.eye(2)


def particle_filter(ys, n, seed):
    """A bootstrap filter for stochastic volatility."""
    gen = np.random.default_rng(seed)
    h, loglik, means = gen.normal(size=n), 0.0, []
    for y in ys:
        h = 0.95 * h + 0.3 * gen.standard_normal(n)
        logw = -0.5 * (h + y**2 * np.exp(-h))
        w = np.exp(logw - logw.max())
        loglik += logw.max() + np.log(w.mean())
        w /= w.sum()
        means.append(w @ h)
        u = (gen.random() + np.arange(n)) / n
        h = h[np.minimum(np.searchsorted(np.cumsum(w), u), n - 1)]
    return np.array(means), loglik


def gp_nll(theta, X, y):
    """A Gaussian process's negative log marginal likelihood."""
    length, amplitude, noise = np.exp(theta)
    d2 = np.sum((X[:, None, :] - X[None, :, :]) ** 2, axis=-1)
    K = amplitude**2 * np.exp(-0.5 * d2 / length**2) + noise**2 * np.eye(len(X))
    L = np.linalg.cholesky(K)
    alpha = scipy.linalg.cho_solve((L, True), y)
    return 0.5 * y @ alpha + np.sum(np.log(np.diag(L))) + 0.5 * len(X) * np.log(2 * np.pi)


def gp_args(seed=0):
    X = rng(seed).random((800, 3))
    return np.array([-1.0, 0.0, -2.0]), X, np.sin(4 * X).sum(1)


def lotka_volterra(y, p):
    prey, predator = y
    a, b, c, d = p
    return np.array([a * prey - b * prey * predator, d * prey * predator - c * predator])


def ode_loss(p, y0, data, dt):
    """The misfit of a Runge-Kutta path."""
    y, path = y0, []
    for _ in range(len(data)):
        k1 = lotka_volterra(y, p)
        k2 = lotka_volterra(y + dt / 2 * k1, p)
        k3 = lotka_volterra(y + dt / 2 * k2, p)
        k4 = lotka_volterra(y + dt * k3, p)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        path.append(y)
    return np.mean((np.array(path) - data) ** 2)


def ode_args(seed=0, n=1500):
    return np.array([1.1, 0.4, 0.4, 0.1]), np.array([10.0, 5.0]), 3 + rng(seed).random((n, 2)), 0.02


def dtw(a, b):
    """Dynamic time warping."""
    n, m = len(a), len(b)
    D = np.full((n + 1, m + 1), np.inf)
    D[0, 0] = 0.0
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            D[i, j] = abs(a[i - 1] - b[j - 1]) + min(D[i - 1, j], D[i, j - 1], D[i - 1, j - 1])
    return D[n, m]


def thomas(a, b, c, d):
    """A tridiagonal solve along axis 0: for one system, or a batch of them as in ADI."""
    n = len(d)
    cp, dp, x = np.empty_like(d), np.empty_like(d), np.empty_like(d)
    cp[0], dp[0] = c[0] / b[0], d[0] / b[0]
    for i in range(1, n):
        m = b[i] - a[i] * cp[i - 1]
        cp[i] = c[i] / m
        dp[i] = (d[i] - a[i] * dp[i - 1]) / m
    x[-1] = dp[-1]
    for i in range(n - 2, -1, -1):
        x[i] = dp[i] - cp[i] * x[i + 1]
    return x


def thomas_args(shape, seed=0):
    return (
        -np.ones(shape),
        3 + rng(seed).random(shape),
        -np.ones(shape),
        rng(seed + 1).random(shape),
    )


def implied_volatility(price, S, K, T, r):
    """Newton's method on the Black-Scholes price."""
    sigma = np.full_like(price, 0.4)
    for _ in range(6):
        d1 = (np.log(S / K) + (r + sigma**2 / 2) * T) / (sigma * np.sqrt(T))
        d2 = d1 - sigma * np.sqrt(T)
        model = S * special.ndtr(d1) - K * np.exp(-r * T) * special.ndtr(d2)
        vega = S * np.sqrt(T) * np.exp(-(d1**2) / 2) / np.sqrt(2 * np.pi)
        sigma = np.clip(sigma - (model - price) / vega, 0.01, 3.0)
    return sigma


def option_args(seed=0, n=200_000):
    g = rng(seed)
    return (
        g.uniform(12, 18, n),
        g.uniform(98, 102, n),
        g.uniform(95, 105, n),
        g.uniform(0.5, 2, n),
        0.02,
    )


def stack_and_detect(frames, flat):
    """A sigma-clipped stack of exposures, and the fluxes of its sources."""
    frames = frames / flat
    frames -= np.nanmedian(frames, axis=(1, 2), keepdims=True)
    centre = np.nanmedian(frames, axis=0)
    spread = np.nanstd(frames, axis=0)
    frames[np.abs(frames - centre) > 2.5 * spread] = np.nan
    image = ndimage.gaussian_filter(np.nanmean(frames, axis=0), 1.5)
    labels, count = ndimage.label(image > np.percentile(image, 99))
    return image, ndimage.sum_labels(image, labels, np.arange(1, count + 1))


def stack_args(seed=0):
    g = rng(seed)
    frames = g.normal(100, 5, (12, 256, 256)).astype(np.float32)
    frames[g.random(frames.shape) < 0.01] = np.nan
    return frames, g.normal(1, 0.01, (256, 256)).astype(np.float32)


def sparse_cg(A, b, tolerance):
    """Conjugate gradients on a CSR matrix, with a Jacobi preconditioner."""
    inverse_diagonal = 1 / A.diagonal()
    x, r = np.zeros_like(b), b.copy()
    z = inverse_diagonal * r
    p, rz = z.copy(), r @ z
    while np.linalg.norm(r) > tolerance:
        Ap = A @ p
        alpha = rz / (p @ Ap)
        x += alpha * p
        r -= alpha * Ap
        z = inverse_diagonal * r
        rz, old = r @ z, rz
        p = z + rz / old * p
    return x


def cg_args(seed=0, n=200):
    T = scipy.sparse.diags([-1.0, 2.05, -1.0], [-1, 0, 1], shape=(n, n))
    return scipy.sparse.csr_array(scipy.sparse.kronsum(T, T)), rng(seed).random(n * n), 1e-8


def wet_bulb(t, dewpoint):
    """Stull's wet-bulb temperature."""
    e = lambda c: 6.112 * np.exp(17.67 * c / (c + 243.5))
    rh = np.clip(100 * e(dewpoint) / e(t), 5, 99)
    return (
        t * np.arctan(0.151977 * np.sqrt(rh + 8.313659))
        + np.arctan(t + rh)
        - np.arctan(rh - 1.676331)
        + 0.00391838 * rh**1.5 * np.arctan(0.023101 * rh)
        - 4.686035
    )


def weather_args(seed=0):
    t = rng(seed).uniform(0, 40, 1_000_000)
    return t, t - rng(seed + 1).uniform(0, 15, t.size)


def diffusion(u, steps):
    """Many explicit steps. Its first call shows that the trace doesn't grow with their count."""
    for _ in range(steps):
        new = u.copy()
        new[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4
        u = new
    return u


ARGUMENTS = {
    "diffusion": lambda: (rng().random((600, 600)), 1000),
    "navier_stokes": lambda: (rng().normal(size=(256, 256)), 1e-3, 1e-3, 5),
    "kalman": kalman_args,
    "particle_filter": lambda: (rng().normal(size=100), 10_000, 0),
    "gp_nll": gp_args,
    "ode_loss": ode_args,
    "dtw": lambda: (rng().random(200), rng(1).random(200)),
    "thomas/one": lambda: thomas_args(20_000),
    "thomas/batched": lambda: thomas_args((1000, 2000)),
    "implied_volatility": option_args,
    "stack_and_detect": stack_args,
    "sparse_cg": cg_args,
    "wet_bulb": weather_args,
}
