"""This package is the supervisor's side of the egress proxy.

proxies.py        gives each sandbox its team's proxy, or one of the shared ones
proxy_link.py     starts one proxy, restarts it, and exchanges messages with it
first_use.py      finds out when a sandbox first uses a listener
own_connector.py  gives the proxy connections to a sandbox's own addresses
record.py         sums up what the proxy reports about one sandbox
ledgers.py        reads the counts of tokens that a dead proxy had not yet reported
placeholders.py   makes what a sandbox holds in the place of secrets
secret_store.py   reads the secrets that the proxy puts into requests
sources/          makes those that come from an OAuth server, an AWS key or a command
identity.py       gives each sandbox an id and a CA of its own
trust.py          makes that CA, and the trust stores that a sandbox is given
nss.py            makes the certificate database that Chromium reads
"""
