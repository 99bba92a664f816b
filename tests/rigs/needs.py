"""What a test does when the machine lacks something."""

import os
import shutil

import pytest


def cannot_run(reason):
    """A skip at a desk, and a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def need_program(name):
    if not shutil.which(name):
        cannot_run(f"{name} is not installed")
