# shellcheck shell=bash
# `./dev test work` sources this, to install the programs that the tests run.
# Maven's compiler plugin needs a list of versions that comes with junit5.
need_packages chromium libnss3-tools maven libmaven-compiler-plugin-java junit5 \
  fakeroot git-lfs wget make libpq5 libxslt1.1

# PostgreSQL's package would start a server. Its programs find their files from wherever they are.
if ! compgen -G "$unpacked/postgresql-client-*.stamp" >/dev/null; then
  apt-cache show postgresql &>/dev/null || apt_get update >&2
  postgresql=$(apt-cache depends postgresql | sed -n 's/.*Depends: postgresql-\([0-9]\+\)$/\1/p' | sort -n | tail -n 1)
  need_unpacked "postgresql-$postgresql" "postgresql-client-$postgresql"
fi
