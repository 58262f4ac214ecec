"""Architectures, each of which gives both its kernels and its finite network."""
