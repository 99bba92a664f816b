"""This package has one adapter for each kind of harness, and base.py says what an adapter is.

json_rpc.py is shared by Codex and the Agent Client Protocol, on which gemini.py and opencode.py
are presets. flags.py reads a harness's `command`. registry.py lists the adapters, and
docs/harnesses.md says how to add one.
"""
