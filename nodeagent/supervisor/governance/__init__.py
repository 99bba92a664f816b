"""Changing what a node allows, and bringing live sandboxes under the change.

agents.py        agents' policies
reloading.py     the config file
halting.py       the emergency halt
enforcement.py   holds live sandboxes to the first two
governor.py      looks at the volume and the file for what others have changed
"""
