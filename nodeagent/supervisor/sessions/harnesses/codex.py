"""OpenAI's Codex."""

import json
from collections.abc import Iterator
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
# has the model's real items, and then that output.
_SCRIPT = r"""
set -e
thread=$1; shift
rollout() {
    find "$CODEX_HOME/sessions" -type f -name "rollout-*-$thread.jsonl" 2>/dev/null | head -n 1
}
mkdir -p "$CODEX_HOME"
rm -rf "$CODEX_HOME/config.toml"
printf %s "$NODEAGENT_CODEX_CONFIG" >"$CODEX_HOME/config.toml"
unset NODEAGENT_CODEX_CONFIG
file=$(rollout) known=0 events=$(mktemp)
[ -z "$file" ] || known=$(wc -c <"$file")
exec 3<&0
"$@" <&3 3<&- >"$events" &
codex=$!
(
    trap '' TERM
    while [ -z "$file" ]; do
        kill -0 $codex 2>/dev/null || last_look=1
        thread=$(sed -n 's/^{"type":"thread.started","thread_id":"\([0-9a-f-]*\)".*/\1/p' "$events")
        file=$(rollout)
        [ -n "$file" ] || { [ -z "$last_look" ] && sleep 0.05; } || exit 0
    done
    exec tail --pid=$codex --sleep-interval=0.05 --follow --bytes=+$((known + 1)) "$file"
) &
trap : TERM
status=0
wait $codex || status=$?
wait
echo
cat "$events"
exit $status
"""
_FLAGS = ("exec", "--json", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox")


class Codex(Adapter):
    """This adapter runs Codex, and reads its stream of JSON events."""

    login = Login("OPENAI_API_KEY", "sk-nodeagent-", "authorization")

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
                if item := _item_from(payload):
                    yield item
            case {"type": "session_meta", "payload": {"id": str(thread)}}:
                self.report.resume_id = thread
            case {"type": "token_usage_record", "payload": {"usage": usage}}:
                # Each request's own. The total at the end counts earlier turns too.
                kinds = ("input", "output", "cached_input", "reasoning_output")
                used = Tokens(*(count(usage, f"{kind}_tokens") for kind in kinds))
                self.report.tokens = used.plus(self.report.tokens)
            case {"type": "turn.completed"}:
                self.report.finished = True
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
