"""A network's Jacobian, and the kernels, diagonals and products that are made of it."""
