"""Symmetric operators and their solvers. Nothing here knows of kernels or networks."""
