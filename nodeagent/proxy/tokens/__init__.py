"""This package counts the tokens in models' replies, and keeps a sandbox to its budget.

Only budget.py waits for anything. The rest does no I/O:

    budget.py     holds what a sandbox has used, and lets its model requests go a few at a time
    endpoints.py  tells from a request's host and path whether it spends tokens
    errors.py     words a refusal in the shape of each API
    requests.py   reads a request for what would keep its reply from being counted
    replies.py    finds the usage in a reply, streamed or not
    usage.py      turns each API's usage object into one kind of count
    scanner.py    finds a few values in JSON of any size, in flat memory
"""
