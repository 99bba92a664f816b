"""All that nodeagent stores, on real NFS. `./dev test nfs` runs these in the guest.

Each test runs with and without `root_squash`, on the two nodes `one` and `two` that all share. To
add a stored thing, have `two` look for it first, change it through `one`, and look again at once.
That first look is what fills the caches of `two`. Leave both nodes running and open.
"""
