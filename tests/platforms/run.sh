# shellcheck shell=bash disable=SC2154
# `./dev test PLATFORM` sources this, with the platform and then the arguments for its tests.

need_packages debian-archive-keyring
mkdir -p .cache
case $1 in
debian13)
  need_packages git mmdebstrap
  as_root tests/platforms/in-debian13 debian13 ./dev test "${@:2}"
  ;;
arm64)
  need_packages git mmdebstrap
  as_root tests/platforms/in-debian13 arm64 tests/platforms/on-arm64 "${@:2}"
  ;;
old-bubblewrap)
  # These come first, so that what they install in the checkout is not root's.
  need_test_tools
  need_grpcurl
  need_runsc
  as_root tests/platforms/with-old-bubblewrap ./dev test "${@:2}"
  ;;
esac
