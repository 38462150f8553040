"""Registers the functions that few programs use. It is loaded when the table first lacks one."""

# ruff: noqa: F401
from llgrad.numpy import fourier, host_steps, quantiles, solvers, special, statistics
