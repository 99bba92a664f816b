"""This package has the messages between nodeagent's own processes. None of them is public.

launcher.py           with the launcher; guards.py and deadlines.py add to those
descriptor_store.py   with the process that holds descriptors for the supervisor
init.py               with a sandbox's init
proxy.py              with a proxy; secrets.py has those by which it gets a secret
ledger.py             the file in memory in which a proxy keeps its counts of tokens
packer.py             with the packer
applier.py            with the applier
"""
