"""Specs, config, results, errors and messages: the data that every other package shares."""
