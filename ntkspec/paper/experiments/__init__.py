"""A module per experiment."""
