"""Routines: programs with the user's own loops and branches, which update memory in place."""
