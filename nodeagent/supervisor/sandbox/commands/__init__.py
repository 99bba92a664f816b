"""This package runs commands in one sandbox, and carries their output.

commands.py     starts each command or copy through init, and says how it ended
command.py      carries the streams of one command
background.py   keeps the sandbox's background processes
event_queue.py  passes output to the caller that owns a command
output_log.py   keeps output for callers that attach later
"""
