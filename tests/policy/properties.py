"""Keeps a property of the form "if A, then B" from passing because A was never true."""

from collections import Counter


def reaching(**least):
    """Gives a Hypothesis test a Counter as its first argument, and checks the counts at the end."""

    def decorate(check):
        def test():
            check(reached := Counter())
            assert all(reached[case] >= count for case, count in least.items()), reached

        return test

    return decorate
