"""This backend runs a sandbox on gVisor. backend.py starts runsc, and oci.py configures it."""
