"""Kernels: of the cosine, of offsets on a torus, and on a sample as a `Gram` operator."""
