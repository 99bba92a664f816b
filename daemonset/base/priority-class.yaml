apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: nodeagent
value: 1000000
description: Above ordinary workloads, since evicting this pod ends every sandbox on its node.
