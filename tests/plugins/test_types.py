import subprocess


def test_the_plugins_pass_strict_mypy_against_the_real_packages():
    command = [".venv/bin/mypy", "--config-file", "tests/plugins/mypy.ini"]
    checked = subprocess.run(command, capture_output=True, text=True, check=False)
    assert checked.returncode == 0, checked.stdout + checked.stderr
