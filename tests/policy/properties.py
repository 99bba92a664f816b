"""Says how many examples a property test tries, and how many of them must reach each case."""

from collections import Counter

from hypothesis import settings

is_long = False
"""conftest.py sets this from `--long`. Without it, each number below is cut to a quarter."""


def examples(full):
    return settings(max_examples=_scaled(full))


def reaching(**least):
    """Gives a Hypothesis test a Counter as its first argument, and checks the counts at the end.

    That keeps a property of the form "if A, then B" from passing because A was never true.
    """

    def decorate(check):
        def test():
            check(reached := Counter())
            assert all(reached[case] >= _scaled(count) for case, count in least.items()), reached

        return test

    return decorate


def _scaled(full):
    return full if is_long else max(full // 4, 1)
