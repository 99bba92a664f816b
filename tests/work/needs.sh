# shellcheck shell=bash
# `./dev test work` sources this, to install the programs that the tests run.
need_packages chromium libnss3-tools maven libmaven-compiler-plugin-java make sqlite3 strace libpq5 libxslt1.1

# PostgreSQL's package would start a server. Its programs find their files from wherever they are.
if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
  postgresql=$(apt-cache depends postgresql | grep -om1 'postgresql-[0-9]\+')
  need_unpacked "$postgresql" "${postgresql/-/-client-}"
fi
