"""The puller is a short-lived process that downloads one image, and has no privilege.

messages.py   what it and the supervisor say to each other
__main__.py   gives up its privileges, and watches the download's size and speed
skopeo.py     runs skopeo in bubblewrap
network.py    gives it a network in which there is only the relay
relay.py      carries skopeo's connections as the config's `network` says
failures.py   turns skopeo's words into an error that names the cause
archive.py    sends what skopeo has downloaded as an OCI archive
"""
