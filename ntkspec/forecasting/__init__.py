"""The forecast: its problem, its solver, its diagnostics and its result."""
