"""One line of NumPy code at a time, on ndarrays and on Arrays."""

import pytest

import llgrad.numpy as xp
from support.numpy_lines import lines, run

COMPILED = lines("""
    a * 2 + v ## 1 - u ## u + 1.5 ## s * a ## s * 2 ## z + 1 ## -f ## f + a ## f * v ## c + 1
    u / 2 ## i // 2 ## divmod(a, b) ## a ** 2 ## 2 ** u ## ~m ## m + m ## u << 1 ## a + [1, 2, 3, 4]
    a + np.ones(4, ">f4") ## np.float32(2) * u ## np.ones(4) @ v ## i < np.uint64(1)
    np.add(u, 1, dtype=np.int64) ## np.multiply.outer(v, i) ## np.maximum.reduce(a)
    np.add.accumulate(u) ## np.logical_and.reduce(a > 0, axis=1) ## np.add(a, v, out=b)
    np.sqrt(b, b) ## a += v; a ## f *= a; f ## a[1:] -= a[:-1] ## t = s; t += 1; (s, t)
    t = z; t += 1; z ## t = v[0]; v[0] = 9; t ## t = v[0, ...]; v[0] = 9; t ## t = v[0]; t += 1; v

    a[1] ## a[-1, 2] ## a[::-1, 1::2] ## a[None, ..., 0] ## a[5:] ## z[()] ## z[...] ## s[...]
    s[None] ## a[:, i] ## a[[0, 2]] ## a[[]] ## a[i[:2], i[2:]] ## c[0, :, i[:2]] ## c[:, 0, [1, 2]]
    c[i, :, i[1:2]] ## v[k] ## a[k, 2] ## v[i.argmax()] ## a[np.int32(1)] ## list(v) ## len(a)
    a[1:-1, 1:-1] = 7 ## a[:, 0] = [1, 2, 3] ## a[0] = b[None, 1] ## v[i] = a[0] ## a[:, i] = 0
    f[...] = a ## i[0] = 2.9 ## u[:2] = [1.5, 2] ## v[k] = 4 ## v[1:] = v[:-1] ## v[i] += 1
    a[a > 0] = 0 ## a[a > 0] *= 3 ## a[a > 0] = np.log(a[a > 0]) * b[a > 0] ## a[m] = v
    a[m] += v ## a[:, v > 0] = 1 ## a[m, 0] = 5 ## f[f < 0] = -f[f < 0] ## a[a > 0].sum()
    a[a > 0].mean() ## a[a > 0].max() ## a[m].mean(axis=0) ## a[a > 0].std() ## a[a > 99].sum()
    np.add.at(v, i, 1) ## np.subtract.at(v, i, a[0]) ## np.maximum.at(a, (i, i), 1.0)
    np.take(a, i, 1) ## a.take(5) ## v.take([7, -9], mode="clip") ## v.take([7], mode="wrap")
    np.take_along_axis(a, a.argsort(1, "stable"), 1) ## np.copyto(a, v, where=a > 0) ## a.fill(2)

    a.T ## a.mT ## c.transpose(1, 0, 2) ## a.reshape(2, -1) ## a.T.reshape(-1) ## f.reshape(12)
    f.reshape(2, 6, order="F") ## a[:, ::2].reshape(-1) ## v[::2].ravel() ## a.ravel() ## z.ravel()
    f.ravel("F") ## a.flatten() ## (f + 1).T.ravel() ## a[:1].squeeze() ## s.reshape(1) ## s.T
    np.expand_dims(a, (0, -1)) ## np.moveaxis(c, 0, -1) ## c.swapaxes(0, 2) ## np.flip(a)
    np.fliplr(a) ## np.flipud(a) ## np.rot90(a) ## np.rot90(a, 3) ## np.split(a, 2, 1)
    np.array_split(v, 3) ## np.atleast_2d(v) ## np.atleast_3d(a, s) ## np.broadcast_to(v, (2, 4))
    sliding_window_view(a, (2, 2)) ## f.diagonal(1) ## np.diagonal(c, -1, 0, 2) ## np.diag(v, -1)
    np.diag(a) ## a.real ## a.imag ## f.strides
    (f.flags.c_contiguous, f.flags["F"], a.flags.writeable) ## list(f.flat)[:2] ## v ** 4
    (np.shape(a), np.ndim(a), np.size(a), a.nbytes, np.result_type(u, 1.0))

    np.concatenate([a, b[:1]]) ## np.concatenate((f, f), 1) ## np.concatenate([u, i], None)
    np.stack([v, i], -1) ## np.vstack([a, v]) ## np.hstack([v, s]) ## np.column_stack([v, a.T])
    np.dstack([a, b]) ## np.append(v, 1) ## np.tile(v, (2, 1)) ## a.repeat(2, 0) ## np.roll(a, 5)
    np.roll(f, (1, -1), (0, 1)) ## np.pad(a, 1) ## np.pad(f, ((1, 0), (0, 2)), "edge")
    np.pad(v, 2, "reflect") ## np.pad(v, 2, "symmetric") ## np.pad(v, (1, 3), "wrap")
    np.pad(a, 1, constant_values=(1, 2)) ## np.triu(a, 1) ## np.tril(a) ## np.fill_diagonal(a, 0)
    np.meshgrid(v, i[:2]) ## np.meshgrid(v, i, indexing="ij", sparse=True)

    f.copy() ## np.copy(f) ## copy.copy(f) ## c.astype(np.float32) ## a.astype(float, copy=False)
    s.astype(int) ## np.zeros_like(f) ## np.ones_like(c, int) ## np.full_like(u, 2.5) ## s.copy()
    np.zeros_like(a, shape=5) ## np.zeros((2, 3), order="F", like=a) ## np.full(3, s, like=a)
    np.array([s, 1, v[0]], like=a) ## np.array(v, ndmin=2, like=a) ## np.asarray(a, like=a)
    np.arange(5, like=a) ## np.arange(0.1, 2, 0.3, like=a) ## np.eye(2, 3, 1, like=a)
    np.linspace(z, 2, 7) ## np.linspace(s, 0, 4, False, True) ## np.ascontiguousarray(f, like=a)

    a.sum() ## u.sum() ## m.sum() ## c.sum(1) ## c.sum((0, 2), keepdims=True) ## u.prod(dtype="u1")
    f.max(0) ## a.min() ## i.mean() ## a.var(1, ddof=1) ## f.std() ## a.argmax() ## f.argmin(1)
    a.argmax(keepdims=True) ## m.any() ## a.all(0) ## np.ptp(a, 1) ## np.count_nonzero(a, 1)
    e.sum(0) ## e.mean(0) ## a.sum(0, out=v) ## n.max(1) ## np.nansum(n, 0) ## np.nanmean(n, 0)
    np.nanmax(n, 0) ## np.nanstd(n[:1]) ## np.nancumsum(n) ## f.cumsum(1) ## u.cumprod() ## z.sum()
    np.sort(n) ## v.sort() ## np.sort(a, None) ## np.average(a, 0) ## a.trace()

    a @ v ## a @ b.T ## v @ v ## a.dot(i) ## np.dot(s, v) ## np.dot(a[:, :2], c) ## np.inner(a, b)
    np.outer(v, u) ## np.vdot(a, b) ## np.vecdot(a, v) ## np.tensordot(a, b) ## m @ m
    np.tensordot(a, c, ([1], [0])) ## np.einsum("ij,ij->i", a, b) ## np.einsum("ij->", a)
    np.einsum("...j,j", a, v, optimize=True) ## np.cross(a.T, b.T) ## np.convolve(v, v[:2], "same")
    np.convolve(v[:3], v) ## np.correlate(v, v[:2], "same") ## np.linalg.norm(a) ## np.polyval(v, a)
    np.linalg.norm(a, axis=1, keepdims=True) ## np.linalg.norm(i, 1) ## np.linalg.norm(v, np.inf)
    np.linalg.norm(v, 3) ## np.linalg.norm(a, "fro")

    np.where(a > 0, a, 0) ## np.where(m, 1, 2.0) ## np.where(s > 0, s, 0) ## np.clip(a, -1, v)
    u.clip(-5, 100) ## np.clip(f, None, 0) ## a.round(1) ## np.round(i) ## np.nan_to_num(n)
    np.isclose(a, 0.25) ## np.diff(a, 2) ## np.diff(m) ## np.diff(v, prepend=0) ## np.sinc(v)
    np.gradient(a, 0.5) ## np.trapezoid(a, v) ## np.select([a < 0, a > 1], [v, 2], 7)
    np.select([m, ~m], [1, 2]) ## np.select([f < 0], [f], 1.5) ## np.cov(a)
    np.cov(v) ## np.cov(v, i, bias=True) ## np.cov(a, b, ddof=2) ## np.corrcoef(a) ## np.corrcoef(v)
    np.corrcoef(a, b, False) ## np.cov(a[:, :1], rowvar=False) ## np.cov(f, None, False)
""")

HOST_CALLS = lines("""
    bool(s) ## float(z) ## int(k) ## [1, 2, 3][k] ## v.tolist() ## a.item(5) ## f"{s:.2f}" ## str(a)
    hash(s) ## round(s) ## round(s, 1) ## s.is_integer() ## 3.0 in v ## [0] * k ## a[k] ## v[k:]
    a[a > 0] ## a[:, v > 0] ## a[m].T ## a[a > 0].shape ## a[a > 0] = b[b > 0][: (a > 0).sum()]
    a[m] = b[:2] ## a[a > 0] + a[a > 0][::-1] ## t = v[v > 0]; v[:] = 0; t ## v[True] ## v.nonzero()
    np.where(m) ## np.unique(i, return_counts=True) ## np.linalg.solve(a[:, :3], v[:3])
    np.fft.rfft(v) ## v * 1j ## v.astype(str) ## v + np.array([1, 2, 3, 4], object) ## v == None
    v == "text" ## u > 300 ## i ** i[:1] ## m ** 2 ## np.median(a, 0) ## np.allclose(a, b)
    a.sum(where=a > 0) ## a.max(initial=99) ## np.add(a, 1, out=b, where=a > 0) ## np.gcd(i, 4)
    np.add(a, 1, order="F") ## f.ravel("K") ## np.pad(v, 1, "mean") ## np.einsum("ij->ji", a)
    np.put(a, [1, 5], 9) ## np.putmask(f, f > 0, 0) ## a[1].partition(1) ## a.flat[3] = 9
    a.view()[0] = 1 ## a.view(np.int64)[0] = 0 ## np.asarray(a)[0] = 1 ## np.array(a)[0] = 1
    np.bitwise_or.at(i, [0, 0], 4) ## np.nan_to_num(n, copy=False) ## np.add.reduceat(v, [0, 2])
    np.fill_diagonal(a, [1, 2, 3]) ## t = np.ones(4); t += v; t ## np.ones(3)[i] ## a.flags.forc
    np.random.default_rng(0).shuffle(v) ## pickle.loads(pickle.dumps(f)) ## np.shares_memory(a, a.T)
    np.ma.masked_less(np.arange(4), 1).__radd__(v).filled(0) ## np.trim_zeros(v) ## v.repeat(u % 3)
    np.stack(deque([v, v])) ## a.flat[::5] += 1 ## np.array(f.flat) ## np.count_nonzero(a)
    np.apply_along_axis(np.sum, 0, a) ## a.sum(0, out=np.zeros(4)) ## np.ix_(i, i) ## a.tobytes()
    np.average(a, weights=abs(b)) ## np.average(a, 1, abs(v), keepdims=True) ## np.cov(v[:1])
    np.average(u, weights=u) ## np.average(f, 0, abs(f)) ## np.digitize(a, [-1, 0.25, 0.25, 1])
    np.digitize(a, [0.25, 1], True) ## np.digitize(a, [1, 0.25]) ## np.cov(a[:1], rowvar=False)
""")

INVALID = lines("""
    a + m ## u + 300 ## u - -1 ## m - m ## -m ## a & a ## i ** -1 ## i += 0.5 ## v += a ## a @ a
    a[3] ## a[0, 0, 0] ## a[1.0] ## a[v] ## a[[5]] ## v[m] ## a[..., ...] ## a["x"] ## v[::0]
    v[0] = [1, 2] ## v[:] = a ## u[0] = 256 ## i[0] = float("nan") ## u[:1] = [300] ## s[()] = 1
    v[:] = "x" ## a[a > 0] = v[:2] ## np.broadcast_to(v, (2, 4))[0] = 1
    t = a.diagonal(); t += 1 ## bool(a) ## float(a) ## [1][s] ## len(z) ## iter(s) ## hash(a)
    a.reshape(5) ## a.reshape(-1, -1) ## a.transpose(0) ## a.squeeze(0) ## v.mT ## a.missing
    a.sum(2) ## a.sum((0, 0)) ## a.sum([0]) ## a.sum(wrong=1) ## e.max(0) ## e.argmax() ## z.sort()
    a.argmax((0, 1)) ## float(a[a > 99].max()) ## np.concatenate([a, v]) ## np.stack([a, v])
    np.concatenate([s, s]) ## np.dot(a, a) ## np.einsum("ij,jk", a, a) ## np.pad(v, -1) ## z @ z
    np.pad(v, 1.0) ## v.repeat(-1) ## np.zeros(-1, like=a) ## np.sort(v, kind="x") ## np.diag(c)
    np.where(m, 1) ## np.add(a, 1, out=v) ## np.sqrt(v, out=i) ## np.linalg.norm(v, "fro")
    a.setflags(write=False); a[0] = 1 ## a.flags.writeable = False; a += 1
    np.copyto(i, v) ## round(a) ## np.roll(v, 1, 1) ## np.tile(v, -1)
    np.average(v, weights=v * 0) ## np.average(a, weights=v) ## np.digitize(v, [0, 2, 1])
    np.select([v], [v]) ## np.select([m], [1, 2]) ## np.cov(c) ## np.cov(a, m)
""")


@pytest.mark.parametrize("line", COMPILED)
def test_compiled(line):
    run(line)


@pytest.mark.parametrize("line", HOST_CALLS)
def test_run_by_numpy(line):
    run(line, compiled=False)


@pytest.mark.parametrize("line", INVALID)
def test_raises_what_numpy_raises(line):
    run(line)


def test_the_standard_counts_in_an_array():
    counts = xp.count_nonzero(xp.eye(3)), xp.count_nonzero(xp.asarray(2))
    assert [(type(x), x.tolist()) for x in counts] == [(xp.Array, 3), (xp.Array, 1)]


def test_changing_the_shape_in_place():
    """NumPy deprecates both ways, so it isn't the oracle here."""
    a = xp.arange(6)
    a.shape = (2, -1)
    with pytest.raises(AttributeError):
        a.T.shape = 6
    f = a.copy("F")
    a.resize(2, 4), f.resize((2, 2))
    assert (a.tolist(), f.tolist()) == ([[0, 1, 2, 3], [4, 5, 0, 0]], [[0, 1], [3, 4]])
