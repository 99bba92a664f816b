"""These plug-ins let other tools use nodeagent. Each is a client, and needs an extra of its own."""
