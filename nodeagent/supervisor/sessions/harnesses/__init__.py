"""This package has one adapter for each kind of harness. docs/adapters.md says how to add one.

base.py       says what an adapter is
registry.py   lists the adapters by their kinds
command.py    drives any program that reads and writes lines of JSON
claude.py     drives Claude Code; claude_usage.py adds up its tokens
codex.py      drives Codex; codex_items.py translates its items
acp.py        speaks the Agent Client Protocol; acp_calls.py translates its tool calls
gemini.py     is a preset on that protocol, as is opencode.py
json_rpc.py   is the base of codex.py and acp.py
flags.py      reads the flags in a harness's `command`
"""
