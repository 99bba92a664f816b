"""This package gets images onto the volume, and from there into the node's cache.

importing.py       receives an image's archive, and stores its layers
pulling.py         shares, bounds and audits the pulls from registries
downloads.py       runs the puller for one image, and removes what it leaves
logins.py          reads a registry's login_file
puller/            the process that downloads an image with skopeo
cache.py           unpacks layers on the node's own disk, where sandboxes mount them
entries.py         names the cache's entries, and locks them
eviction.py        keeps the cache within its size, and its disk above the floor
unpacker_link.py   runs the unpacker, and grants it room
"""
