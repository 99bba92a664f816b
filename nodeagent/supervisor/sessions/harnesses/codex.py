"""OpenAI's Codex."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nodeagent.model.plan import HOME
from nodeagent.model.sessions import Json
from nodeagent.model.spec import BaseUrl
from nodeagent.supervisor.sessions import items
from nodeagent.supervisor.sessions.harnesses.base import Adapter, Login, count
from nodeagent.supervisor.sessions.responses import Tokens

_CONFIG = """\
# nodeagent writes this file anew for each turn.
model = {model}
model_provider = "nodeagent"
check_for_update_on_startup = false
# The provider's own search would bypass the egress rules.
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
features.apps = false
features.plugins = false

[model_providers.nodeagent]
name = "nodeagent"
base_url = {base_url}
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""

# Codex's own output has no call ids, so this prints what the turn adds to its rollout file, which
# has the model's real items, and then that output. It asks only for POSIX, as BusyBox has it.
_SCRIPT = r"""
set -e
thread=$1; shift
find_rollout() {
    for file in "$CODEX_HOME"/sessions/*/*/*/rollout-*-"$thread".jsonl; do
        [ ! -f "$file" ] || return 0
    done
    file=
}
find_thread() {
    while read -r line; do
        case $line in '{"type":"thread.started","thread_id":"'*)
            thread=${line#*'"thread_id":"'}
            thread=${thread%%'"'*}
            return
        esac
    done <"$events"
}
mkdir -p "$CODEX_HOME"
rm -rf "$CODEX_HOME/config.toml"
printf %s "$NODEAGENT_CODEX_CONFIG" >"$CODEX_HOME/config.toml"
unset NODEAGENT_CODEX_CONFIG
events=${TMPDIR:-/tmp}/codex-events.$$
: >"$events"
find_rollout
[ -z "$file" ] || { exec 4<"$file"; cat <&4 >/dev/null; }
exec 3<&0
"$@" <&3 3<&- 4<&- >"$events" &
codex=$!
(
    trap '' TERM
    last_look=
    while :; do
        kill -0 $codex 2>/dev/null || last_look=1
        if [ -z "$file" ]; then
            find_thread
            find_rollout
            [ -z "$file" ] || exec 4<"$file"
        fi
        [ -z "$file" ] || cat <&4
        [ -z "$last_look" ] || exit 0
        sleep 0.1 2>/dev/null || sleep 1
    done
) &
follower=$!
trap : TERM
status=0
wait $codex || status=$?
wait $follower || [ $status != 0 ] || status=1
wait
echo
cat "$events"
exit $status
"""
_UNREAD = "Codex ended its turn, but its rollout file in ~/.codex/sessions could not be read"
_FLAGS = ("exec", "--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox")


@dataclass
class Codex(Adapter):
    """This adapter runs Codex, and reads its stream of JSON events."""

    login = Login("OPENAI_API_KEY", "sk-nodeagent-", "authorization")
    # The `codex` that npm links only starts one of these, and needs Node.js to do it.
    places = tuple(
        f"node_modules/@openai/codex-linux-{cpu}/vendor/{machine}-unknown-linux-musl/bin"
        for cpu, machine in (("x64", "x86_64"), ("arm64", "aarch64"))
    )

    _has_read_rollout: bool = False
    _has_read_message: bool = False

    @property
    def _base_url(self) -> str:
        return self.harness.base_url or "https://api.openai.com/v1"

    def endpoint(self) -> BaseUrl:
        return BaseUrl(f"{self._base_url}/responses")

    def command(self) -> tuple[str, ...]:
        resume = ("resume", self.resume_id) if self.resume_id else ()
        codex = (*(self.harness.command or ("codex",)), *_FLAGS, *resume, "-")
        return ("/bin/sh", "-c", _SCRIPT, "codex", self.resume_id, *codex)

    def env(self) -> dict[str, str]:
        settings = {"model": self.harness.model, "base_url": self._base_url}
        quoted = {key: json.dumps(value, ensure_ascii=False) for key, value in settings.items()}
        return {"CODEX_HOME": f"{HOME}/.codex", "NODEAGENT_CODEX_CONFIG": _CONFIG.format(**quoted)}

    def read(self, event: Any, line: str) -> Iterator[Json]:
        match event:
            case {"type": "response_item", "payload": dict(payload)}:
                self._has_read_rollout = True
                if item := _item_from(payload):
                    self._has_read_message |= item["type"] == "message"
                    yield item
            case {"type": "session_meta", "payload": {"id": str(thread)}}:
                self.report.resume_id = thread
            case {"type": "token_usage_record", "payload": {"usage": usage}}:
                # Each request's own. The total at the end counts earlier turns too.
                kinds = ("input", "output", "cached_input", "reasoning_output")
                used = Tokens(*(count(usage, f"{kind}_tokens") for kind in kinds))
                self.report.tokens = used.plus(self.report.tokens)
            case {"type": "item.completed", "item": {"type": "agent_message"}}:
                self._has_read_rollout &= self._has_read_message  # Or it was read only in part.
            case {"type": "turn.completed"}:
                self.report.finished = True
                if not self._has_read_rollout:
                    self.report.error = self.report.error or _UNREAD
            case {"type": "turn.failed", "error": {"message": message}}:
                self.report.error = items.text_of(message) or "Codex gave no reason"


def _item_from(payload: Json) -> Json | None:
    match payload:
        case {"type": "message", "role": "user" | "developer" | "system"}:
            return None  # The prompt, or context that Codex added.
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name)}:
            return items.call(call_id, name, {"input": payload.get("input")})
        case {"type": "tool_search_call", "call_id": str(call_id)}:
            return items.call(call_id, "tool_search", payload.get("arguments"))
        case {"type": "custom_tool_call_output" | "tool_search_output", "call_id": str(call_id)}:
            return items.call_output(call_id, payload.get("output", payload.get("tools")))
    return items.from_untrusted(payload)
