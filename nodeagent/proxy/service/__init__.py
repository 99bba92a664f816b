"""This package starts the proxy process, and does what the supervisor asks.

No message waits for the work that an earlier one caused, unless both are about one sandbox:

    main.py      gives up privileges, and follows the supervisor's messages
    sandbox.py   puts one sandbox's rules into force
    layers.py    decodes and compiles each distinct layer of rules once
"""
