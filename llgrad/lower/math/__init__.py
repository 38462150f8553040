"""Transcendental functions, as rewrites into arithmetic that vectorizes."""

from llgrad.ir.rewrite import Rules

__all__ = ["transcendentals"]

transcendentals = Rules()
