"""Finite networks: the built-in ones, those of other libraries, and their tangent kernels."""
