"""This package holds the data that all share: specs, the config, statuses, plans and errors.

It also reads that data from files and converts it to and from the API's messages. It is part of
the client's distribution, so it must import on any operating system.
"""
