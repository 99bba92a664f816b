apiVersion: v2
name: nodeagent
description: Runs agent harnesses and model-written commands in sandboxes on each node
type: application
version: 0.2.0
appVersion: "0.2.0"
