"""Finite networks under optax, and what is measured on them."""
