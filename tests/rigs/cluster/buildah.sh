# shellcheck shell=bash
# For scripts whose first argument is a directory: buildah with its storage there, and a Debian base.

# buildah and mmdebstrap make mounts, which must not outlive them.
[[ ${OWN_MOUNTS:-} ]] || OWN_MOUNTS=1 exec unshare --mount -- "$0" "$@"

checkout=$(realpath "$(dirname "$0")/../../..")
mkdir -p "$1"
out=$(realpath "$1")
shift
trusted=/etc/ssl/certs/ca-certificates.crt

buildah() { command buildah --root "$out/storage" --runroot "$out/run" --storage-driver overlay "$@"; }

# Builds daemonset/Containerfile. The secret makes pip and npm trust what this machine trusts.
build() {
    buildah build --isolation chroot --layers --pull-never --build-arg BASE=localhost/base \
        --secret id=ca,src=$trusted --file "$checkout/daemonset/Containerfile" "$@" "$checkout" \
        &>"$out/build.log" </dev/null || { cat "$out/build.log" >&2; exit 1; }
}

if ! buildah inspect --type image localhost/base &>/dev/null; then
    mmdebstrap --quiet --mode=root --variant=minbase bookworm "$out/base.tar"
    container=$(buildah from scratch)
    buildah add --quiet "$container" "$out/base.tar" /
    buildah commit --quiet --rm "$container" localhost/base >/dev/null
    rm "$out/base.tar"
fi
