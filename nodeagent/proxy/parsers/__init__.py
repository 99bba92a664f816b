"""This package parses untrusted bytes. It does no I/O, so it can be fuzzed.

It has two files:

    http1.py      parses and writes HTTP/1 messages
    sniffing.py   tells a protocol from its first bytes, and reads a TLS ClientHello
"""
