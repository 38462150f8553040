"""Odd and invalid uses: scalars, empty arrays, overflow, strange arguments."""

import numpy as np
import pytest

import llgrad.numpy as xp
from llgrad.ir.ops import Op
from support.numpy_lines import lines, run

CORNERS = lines("""
    np.sum(u, dtype=float) ## np.mean(u, dtype=np.float32) ## np.var(a, dtype=np.float16)
    np.var(v, ddof=5) ## np.std(m) ## np.nanvar(i) ## np.nanmean(i)
    np.nanmean(n, dtype=int)
    np.nanvar(v, ddof=4) ## np.nanvar(i, ddof=4) ## np.nanmin(i) ## np.nanmax(e) ## np.nanprod(n)
    np.sum(a, axis=()) ## np.max(a, axis=())
    a.sum(None, None, None, True) ## a.all(0, None)
    a.max(None, None, True) ## a.mean(keepdims=None)
    a.cumsum(out=np.ravel(b)) ## z.cumsum() ## z.argmax() ## s.sum() ## s.cumsum()
    np.sort(z) ## s.ravel() ## s.flatten()
    s.clip(0, 1) ## s.round() ## s.squeeze() ## s.repeat(2) ## s.take(0) ## s.take([0])
    s.diagonal() ## s.mT ## s.trace() ## s.transpose() ## s.swapaxes(0,0)
    np.copy(s) ## np.reshape(s, ()) ## np.squeeze(s) ## np.transpose(s) ## np.flip(z) ## np.flip(s)
    np.real(s) ## np.imag(s) ## np.zeros_like(s) ## np.broadcast_to(s, ()) ## np.expand_dims(s, 0)
    np.tile(s, 2) ## np.tile(z, ()) ## np.roll(z, 1) ## np.clip(z, 0, 1)
    np.round(z) ## np.nan_to_num(z) ## np.nan_to_num(k) ## np.where(z, z, z) ## np.dot(z, z)
    np.isclose(z, z) ## np.diff(z) ## np.polyval(v, s) ## np.polyval(v, 2) ## np.polyval(v[:0], v)
    np.polyval(v.astype("f"), 2.0) ## np.sinc(i) ## np.sinc(u) ## np.sinc(m) ## np.astype(s, int)
    np.astype(z, int)
    np.clip(u, 1.5, 3) ## np.clip(u, 300, 400) ## np.clip(1, v, 2) ## np.clip(1.0, v.astype("f"), 2)
    np.clip(m, None, None) ## np.clip(a, min=0) ## a.clip() ## a.clip(max=1, out=a)
    np.clip(a, 0, 1, out=i) ## np.clip(n, np.nan, 2) ## np.clip(m, False, True) ## np.clip(i, 2, 1)
    np.round(a, -1) ## np.round(a.astype("e"), 3)
    np.round(i) is i ## np.floor(i) ## np.floor(m) ## np.sign(m) ## abs(m) ## +m ## np.square(m)
    np.conj(m) ## m.conj() ## np.isnan(i) ## np.signbit(i) ## np.logical_and(u, 256) ## np.add(m, 1)
    np.add(m, True) ## m * 1.5 ## m / m ## m // m ## m % m ## m << m
    v ** m[0] ## i ** 0.5 ## i ** 2.0 ## u ** 2 ## v ** 0 ## v ** -1 ## v ** 0.5 ## s ** 0.5
    k ** -1 ## 2 ** i ## 2.0 ** i ## a + 2**70 ## a + 10**400 ## s + 1e300 ## i + 2**63
    i / 2**70 ## u / 300 ## u // 0
    np.where(m, n[0], 1e300) ## np.where(v, 1, 0)
    np.where(0.5, v, 0) ## np.where(m, x=1, y=2)
    np.add(1, 2, out=z) ## np.add(1, 2.0, out=v) ## np.add(v, 1, out=(v,)) ## np.add(v, 1, out=None)
    np.add(v, 1, out=s) ## np.add(v, 1, dtype=int) ## np.less(v, 1, dtype=float)
    np.divide(i, 2, dtype="f") ## np.sqrt(u) ## np.exp(m) ## np.divmod(i, 0)
    np.add.reduce(m) ## np.add.reduce(u, None)
    np.maximum.reduce(e) ## np.fmax.reduce(n)
    np.maximum.accumulate(n, 1) ## np.add.accumulate(m) ## np.add.outer(u, 1) ## np.add.outer(s, s)
    np.add.outer(f, v) ## np.add.at(u, i, 1)
    np.add.at(a, (slice(None), i), 1) ## np.add.at(m, [0], True)
    np.subtract.at(m, [0], True) ## np.add.at(v, [7], 1)
    np.add.at(n, ([0],[0]), 0.1) ## np.multiply.at(v, i, v)
    a @= np.eye(4) ## v @= a.T ## v @= v ## u @ u ## np.matmul(a, v, out=b[:, 0])
    np.dot(a, v, out=b[:, 0]) ## np.dot(2, u) ## np.dot(2.0, n)
    np.inner(s, 2) ## np.tensordot(v, v, 1) ## np.tensordot(v, v, 0) ## np.tensordot(v, v, -1)
    np.einsum("i,i", v, v) ## np.einsum("i,->i", n[0], 2.0) ## np.einsum("ii", a[:, :3])
    np.einsum("i->", u) ## np.einsum("i,i->", m, m) ## np.einsum("...i->...", a)
    np.einsum("", s) ## np.einsum("ij,jk->ik", a, v[:, None], optimize="bad")
    np.einsum("i,j->ji", v, v) ## np.cross(u[:3], u[1:]) ## np.cross(m, m) ## np.convolve(v, v[:0])
    np.convolve(i, u) ## np.convolve(v, v, "valid") ## np.convolve(v, v, "same")
    np.convolve(n[1], v[:2]) ## np.convolve(a, v) ## np.correlate(v, v, "full")
    np.correlate(v, v[:3], "same") ## np.convolve(m, m) ## np.linalg.norm(z) ## np.linalg.norm(c)
    np.linalg.norm(c, axis=(0, 1)) ## np.linalg.norm(c, 2)
    np.linalg.norm(v, 0) ## np.linalg.norm(v, -1)
    np.linalg.norm(m) ## np.linalg.norm(a[a > 0]) ## np.trace(c) ## np.trace(u.reshape(2, 2))
    np.outer(a, f) ## np.vecdot(a, v[:1]) ## np.linalg.matmul(a, v, out=None) ## np.vdot(a, v)
    a[()] ## a[(0,)] ## a[[0], [1], None] ## a[[[0]], :] ## a[(0, 1), (1, 2)] ## a[range(2)]
    a[[True, False, True]] ## v[np.array(1)]
    a[np.array(1)] ## v[np.array(1), ...] ## v[u] ## v[u[:1]] ## v[np.uint64(1)]
    v[np.array([1], "u8")] ## v[2**70] ## v[:2**70] ## v[1.0:] ## v[True:] ## v[[1.0]]
    v[np.array([])] ## v[()] = 1 ## e[:, [5]] ## e[[0]] ## e[[]] ## a[i[:0], 9]
    v[[k, k]] ## a[k, :] = 1 ## z[...] = [3]
    z[()] = [3] ## v[0] = v[:1] ## v[:2] = [[1, 2]] ## v[:2] = a[:1, :2]
    v[[0]] = [[1]] ## v[v > 9] = [1] ## v[v > 9] = [1, 2] ## v[v > 0] = [[1]]
    a[a > 0] = [5] ## a[m] = a[:1] ## a[m] = b[m] * v
    i[i > 0] = 1.7 ## i[i > 0] = v[i > 0] ## i[i > 0] += 0.5 ## u[u > 0] = 300 ## u[:] = i
    u[0] = k * 300
    u[0] = -1.5 ## u[0] = 300.0 ## m[0] = 5 ## m[0] = 0.5
    v[0] = 1j ## v[:] = range(4) ## v[:] = (s, 1, k, 2.0) ## del v[0] ## v.fill([1]) ## u.fill(300)
    i.fill(1.5)
    a[m].sum() ## a[m].max(0)
    a[m].ndim ## a[m].dtype ## a[a > 0].any() ## a[a > 99].mean()
    a[a > 0].astype(int).sum() ## np.where(a[a > 0] > 1, 1, 0).sum()
    (a[m] + a[m].sum()).sum() ## t = a[m]; t += 1; t.sum()
    t = a[m]; t += v[m[0] * 1]; t
    t = v[v > 0]; np.negative(t, out=t); t ## t = a[m]; w = np.asarray(t, like=a); w += 1; t
    t = a[m]; w = t.real; w += 1; t ## t = a[m]; w = t.astype(float); w += 1; t
    np.count_nonzero(a[a > 0]) ## a[m].var(0, ddof=1) ## np.ptp(a[a > 0])
    f[f > 0].sum() ## c[c[:, :, 0] > 0].sum(0) ## np.nansum(n[n != 1])
    np.sum(v[v > 0], out=z) ## t = a[m]; mm = m.copy(); m[:] = False; t.sum()
    np.concatenate([a, b], axis=None) ## np.concatenate([v, [1]])
    np.concatenate([u, [1]], dtype="u1") ## np.concatenate([v[:0], v[:0]])
    np.concatenate([e, a.T])
    np.concatenate([v[:2], v[2:]], out=v) ## np.stack([s, 1.0]) ## np.stack([z, z])
    np.hstack([a, b]) ## np.hstack([v, a]) ## np.append(n, 1.0) ## np.append(u, 1)
    np.append(a, b, 0) ## np.tile(f, 1) ## np.tile(v, 0) ## np.repeat(f, 1) ## np.repeat(v, 0)
    np.roll(f, 1) ## np.roll(e, 1)
    np.roll(a, (1, 2)) ## np.pad(v, 0)
    np.pad(e, 1) ## np.pad(e, 1, "edge")
    np.pad(i, 1, constant_values=1.7)
    np.pad(v, 1, constant_values=np.nan) ## np.pad(a, [[1], [2]]) ## np.pad(a, [1, 2])
    np.pad(c, 1) ## np.pad(v, True) ## np.triu(f) ## np.tril(m[:, None] & m)
    np.diag(e) ## np.diag(v[:0]) ## np.diag(f, 7) ## np.fill_diagonal(f, s)
    np.rot90(f, 2)
    np.rot90(c, -1, (0, 2)) ## np.rot90(a, 0) ## np.meshgrid(v) ## np.meshgrid(a, s)
    np.diff(v, 9) ## np.diff(u) ## np.diff(n, prepend=0.0) ## np.diff(f, axis=0)
    np.gradient(i) ## np.gradient(f) ## np.gradient(n[0], np.float64(2)) ## np.gradient(a, 1, 2)
    np.trapezoid(u) ## np.trapezoid(n, dx=2)
    np.trapezoid(a, v[:3], axis=0) ## np.average(m) ## np.isclose(u, 1)
    np.isclose(i, u) ## np.isclose(n, n, equal_nan=True) ## np.isclose(1, n) ## np.isclose(m, m)
    np.isclose(u, u[::-1]) ## np.nan_to_num(n, nan=np.inf) ## np.nan_to_num(i)
    np.ptp(m) ## np.count_nonzero(n, 0)
    np.full(2, 300, "u1", like=a) ## np.full((2, 4), v, like=a)
    np.full_like(v, [1, 2, 3, 4])
    np.zeros((), like=a) ## np.zeros(2.0, like=a)
    np.zeros_like(f, shape=(2, 2))
    np.zeros_like(a, shape=(2, 2, 2), order="A") ## np.arange(5, 0, -2, like=a)
    np.arange(3, dtype="f", like=a) ## np.arange(250, 260, dtype="u1", like=a)
    np.arange(0.5, 3, dtype=int, like=a) ## np.arange(0, like=a)
    np.arange(1, 2, 0, like=a)
    np.arange(3, step=2, like=a) ## np.linspace(k, 5, 3) ## np.linspace(k, 5, 4, dtype=int)
    np.linspace(z, 1, -1)
    np.linspace(u[0], u[3], 3) ## np.array([v, v], like=a) ## np.array([[s], [1.0]], like=a)
    np.array([u[0], 1], like=a) ## np.array([v, 1], like=a) ## np.array([s, 300], "u1", like=a)
    np.array([], like=a) ## np.array(s, like=a) ## np.array(f, order="C", like=a)
    np.array(f, copy=False, like=a) ## np.array([[1, 2], [3, 4]], order="F", like=a)
    np.array([f, f], like=a) ## np.array(f, ndmin=3, like=a) ## a.astype(int, casting="safe")
    a.astype(None) ## n.astype(bool) ## a.astype(float, "F") ## a.reshape() ## a.reshape([2, 6])
    e.reshape(-1)
    e.reshape(-1, 0) ## a.transpose() ## a.transpose(None) ## a.transpose([1, 0]) ## v.transpose(0)
    np.squeeze(a) is a ## np.split(v, 3) ## np.split(v, [1, 9]) ## np.unstack(a)
    np.moveaxis(a, 0, 0) ## np.broadcast_to(v, 4) ## np.broadcast_to(a, 4)
    sliding_window_view(a, (2, 2), (0, 0))
    sliding_window_view(v, 2)[0].copy() ## np.size(a, 0) ## np.iscomplexobj(a)
    np.can_cast(a, "f") ## np.take(v, 1)
    np.take(a, [0], 1) ## np.take(v, u[:1]) ## np.take(v, -5) ## np.take_along_axis(v, i, None)
    np.take_along_axis(a, i[None], 1) ## np.copyto(u, 300) ## np.copyto(v, 1) ## np.copyto(i, 1.5)
    np.copyto(v, a[:1]) ## np.copyto(v, 1, where=False) ## np.copyto(m, 1) ## np.sort(m)
    np.sort(f, 0) ## np.sort(e) ## a.sort(None) ## f.argsort(0, "stable") ## np.argmax(n)
    np.argmax(m) ## np.argmax(e, 1) ## np.argmin(a, 0, i) ## np.cumsum(f, 0) ## np.cumsum(e)
    np.cumsum(m, dtype=bool) ## np.cumulative_sum(a, axis=1, include_initial=True)
    list(reversed(v)) ## sum(v) ## s * [1, 2]
    copy.deepcopy([f, s])
    a.base is None
""")
# NumPy itself computes these, or part of them.
HOST_CALLS = lines("""
    np.var(a, mean=a.mean()) ## np.nanargmax(n) ## np.sum(z, axis=0) ## a.any(0, None, None, True)
    z.argmax(0) ## s.argsort() ## np.argsort(z) ## s.fill(1) ## np.pad(z, 1) ## np.round(m)
    np.round(i, -1) ## m ** m ## 2 ** m ## i < 2**63 ## u == -1 ## np.where(m, u[:3], 300)
    np.where(m, u[:3], -1) ## np.where(m, 2**63, 1) ## np.where(m, None, 1) ## np.where(m, "a", "b")
    np.modf(v) ## np.frexp(v) ## np.ldexp(v, 2) ## np.add.reduce(z) ## np.subtract.reduce(v)
    np.add.at(u, i, 300) ## np.add.at(i, [0], 1.5) ## np.add.at(a, m, 1) ## np.negative.at(v, [0])
    np.dot(v, v, out=z) ## np.einsum("...", a) ## np.convolve(s, v) ## np.linalg.norm(a, 2)
    np.linalg.norm(e, np.inf, 0) ## a[np.True_] ## a[True, 0] ## a[0, False] ## a[[], [9]]
    v[k, ...] ## v[k, None] ## a[:, k] += 1 ## v[0, ...] = v[:1] ## v[v > 9] = []
    a[m] = a[None, :1] ## a[m] = b[m][:, :1] ## u[0] = np.int64(300) ## u[:] = np.int64(300)
    u[[0]] = np.int64(300) ## v[0] = None ## v[0] = "1.5" ## a[m].sum(1)
    a[m].sum(0, keepdims=True) ## a[m].min(1) ## a[a > 0].argmax() ## a[a > 0].copy().sum()
    (a[m] + a[m][:, 0].sum()).sum() ## t = a[m]; w = t[:]; w += 1; t ## t = a[m]; t[...] = 0; a
    np.nanmax(n[n != 1]) ## (v[v > 0] * v[:1]).sum() ## len(v[v > 0]) ## v[v > 0] @ v[v > 0]
    np.zeros_like(v[v > 0]) ## np.concatenate(a) ## np.concatenate([v, 1.0], None) ## np.vstack(a)
    np.repeat(v, 1.5) ## np.repeat(v, k) ## np.roll(v, k) ## np.roll(v, 1.5)
    np.pad(v, 5, "reflect") ## np.pad(v[:1], 1, "reflect") ## np.pad(u, 1, constant_values=-1)
    np.pad(v, 1, constant_values=s) ## np.pad(v, 1, constant_values=None) ## np.triu(v)
    np.fill_diagonal(a.T, 1, wrap=True) ## np.fill_diagonal(a, "1") ## np.diff(a, 0)
    np.gradient(a, axis=[0]) ## np.gradient(v, v) ## np.average(a, weights=b) ## np.allclose(a, a)
    np.full(2, -1.5, "u1", like=a) ## np.full_like(i, np.nan).shape ## np.full(2, 2**63, like=a)
    np.zeros(k, like=a) ## np.zeros(i[:1], like=a) ## np.zeros(2, order=None, like=a)
    np.zeros(2, ">f8", like=a) ## np.arange(k, 4, like=a) ## np.arange(start=1, stop=3, like=a)
    np.arange(stop=3, like=a) ## np.linspace(v, 5, 3) ## np.linspace(z, 1, 1) ## a.reshape(k, -1)
    a.reshape(i[:1] * 6) ## a.reshape(-2) ## a.reshape(None) ## sliding_window_view(v, 0)
    np.take(v, [True]) ## np.take(v, m) ## np.take(v, []) ## max(v) ## sorted(v) ## [1, 2] + s
    "%.1f" % s ## "a" * k ## {s: 1}[2.5] ## complex(s) ## isinstance(int(k), int)
    np.array_equal(a, a)
""")


@pytest.mark.stress
@pytest.mark.parametrize("line", CORNERS + HOST_CALLS)
def test_as_numpy(line):
    run(line, compiled=line not in HOST_CALLS)


@pytest.mark.parametrize("size", [96, 101])
def test_a_large_matrix_times_its_transpose_takes_one_triangle(size):
    host = np.random.default_rng(0).normal(size=(7500, size))
    a = xp.asarray(host)
    for x, y in [(host.T, a.T), (host.T.copy() + 1, a.T.copy() + 1)]:
        product = y @ y.T
        assert product.uop.op is Op.COMPOSITE
        found = np.array(product)
        np.testing.assert_allclose(found, x @ x.T, atol=1e-8)
        np.testing.assert_array_equal(found, found.T)
    np.testing.assert_allclose(np.array(a.T @ a[::-1]), host.T @ host[::-1], atol=1e-8)
