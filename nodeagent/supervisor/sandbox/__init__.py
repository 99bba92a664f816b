"""One sandbox: its states, commands, files, output and usage."""
