"""Routines on the CPU: printed as LLVM IR, compiled with its optimizer, and called."""
