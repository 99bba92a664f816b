"""Says how many examples a property test tries, and how many of them must reach each case."""

from collections import Counter

is_long = False
"""conftest.py sets this from `--long`."""


def scaled(full):
    """Returns that number with `--long`, and a quarter of it otherwise."""
    return full if is_long else full // 4


def reaching(**least):
    """Gives a Hypothesis test a Counter as its first argument, and checks the counts at the end.

    That keeps a property of the form "if A, then B" from passing because A was never true.
    """

    def decorate(check):
        def test():
            check(reached := Counter())
            assert all(reached[case] >= count for case, count in least.items()), reached

        return test

    return decorate
