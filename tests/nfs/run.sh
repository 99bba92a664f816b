# shellcheck shell=bash disable=SC2046,SC2154
# `./dev test nfs` sources this, with pytest's arguments. NFS itself runs only in the guest.

need_test_tools netbase libtirpc-common libwrap0 $(tests/rigs/guest/packages)
need_runsc
need_unpacked nfs-kernel-server nfs-common
what=(tests/nfs)
[[ ${1:-} != costs ]] || { what=(-s tests/nfs/costs.py) && shift; }
# Other plugins would take the guest a minute to load.
GUEST_DEADLINE=${GUEST_DEADLINE:-7200} tests/rigs/guest/run \
  env SLOWNESS=8 PATIENCE=400 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
  PATH="$gvisor/usr/bin:/usr/sbin:/usr/bin:$unpacked/usr/sbin:$unpacked/sbin" \
  "$venv/bin/python" -m pytest -p pytest_timeout -v --timeout 600 "${what[@]}" "$@"
