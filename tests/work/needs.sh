# shellcheck shell=bash
# `./dev test work` sources this, to install the programs that the tests run.
