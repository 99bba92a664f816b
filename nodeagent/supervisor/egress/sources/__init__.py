"""Makes the secrets that are not simply read: OAuth tokens, AWS keys, and what a command prints.

registry.py    has one source for each such secret, which all of the node's proxies share
renewal.py     keeps a value, and decides when to make the next
failures.py    says what failed, to the sandbox and in the log
values.py      reads a secret's file, and checks a value
oauth.py       gets a token, by way of token_client/, the process that speaks to the token server
aws_file.py    reads an AWS key
command.py     runs a command
programs.py    refuses a command that a sandbox could change
"""
