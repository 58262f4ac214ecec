"""Splitting a test's cases between `make test` and `make test-long`."""

import pytest
from hypothesis import given, settings


def long(*values):
    """One case, with a value for each argument."""
    return pytest.param(*values, marks=pytest.mark.long)


def long_after(count, values):
    """The cases of one argument, of which only the first few are quick."""
    return [value if i < count else long(value) for i, value in enumerate(values)]


def drawn(quick, many, *strategies, **named):
    """Makes a property test with a few examples, and a long twin of it with many."""

    def decorate(check):
        @pytest.mark.parametrize("examples", [quick, long(many)])
        def test(examples):
            settings(max_examples=examples)(given(*strategies, **named)(check))()

        return test

    return decorate
