"""This package lets code on the event loop use the volume, whose own functions all block.

storage.py        runs those functions in threads, and runs tools on what sandboxes have written
lease_keeper.py   renews the lease of a session
space_watch.py    follows the volume's free space
quota.py          holds a sandbox to its disk limit, and the volume to its floor
image_import.py   receives an image's archive and has it unpacked
"""
