"""This package changes what a node allows, and brings live sandboxes under the change.

agents.py        sets and removes agents' policies
reloading.py     takes up a changed config file
enforcement.py   tightens or stops live sandboxes after either
policy_watch.py  notices that a stored policy has changed
halting.py       imposes and lifts the emergency halt
cordoning.py     keeps new sandboxes off one node
recovery.py      finishes the audit of what a dead supervisor was doing, with policy_check.py
polling.py       looks for what other nodes, or an operator, have changed
"""
