"""Damped Gauss–Newton: `gauss_newton`, its steps, and the linear problem in each."""
