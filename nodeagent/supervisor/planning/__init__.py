"""Turns a request into a plan, or into a refusal."""
