"""Finite networks under optax: the plan, the loops and the engines."""
