"""Healthy training runs in Flax and PyTorch, and faults to plant in them."""
