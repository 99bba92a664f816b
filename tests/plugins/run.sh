# shellcheck shell=bash disable=SC2154
# `./dev test plugins` sources this, with pytest's arguments.
# Inspect needs an older botocore than the E2B SDK in .venv, so these tests have their own packages.

plugins=$root/.cache/plugins

need_plugins() {
  local wanted pins=$root/tests/plugins/constraints.txt
  wanted=$(cat "$root/pyproject.toml" "$pins" - <<<"$root" | sha256sum)
  [[ $(cat "$plugins/stamp" 2>/dev/null) != "$wanted" ]] || return 0
  note "installing Inspect and deepagents into .cache/plugins"
  {
    "$venv/bin/uv" venv -q --clear --python /usr/bin/python3 "$plugins"
    # No test calls a real model, and each run of Inspect would take seconds to import these SDKs.
    printf '%s\n' anthropic google-genai >"$plugins/left-out.txt"
    "$venv/bin/uv" pip install -q --python "$plugins/bin/python" --constraint "$pins" \
      --excludes "$plugins/left-out.txt" --editable "${root}[inspect,deepagents]" \
      hypothesis langchain-tests pytest-timeout pytest-xdist types-psutil
    # The tests write no bytecode. These imports compile the small part that they load.
    env -i "$plugins/bin/python" -c 'import inspect_ai._cli.main, inspect_ai.agent._acp.server' &
    env -i "$plugins/bin/python" -c 'import deepagents.graph, langchain_tests.integration_tests, tests.conftest'
    wait $!
  } >&2 </dev/null
  echo "$wanted" >"$plugins/stamp"
}

need_test_tools
need_plugins
# The environment is empty and the home is new, so no SDK finds a key or a setting.
isolated env -i PATH="$PATH:/usr/sbin" HOME=/run/home LANG=C.UTF-8 CI="${CI:-}" \
  PYTHONPATH="${PYTHONPATH:-}" PYTHONDONTWRITEBYTECODE=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
  "$plugins/bin/python" -m pytest -p asyncio -p timeout -p xdist -n 3 --dist loadgroup \
  -o asyncio_mode=auto -o asyncio_default_fixture_loop_scope=function tests/plugins "$@"
