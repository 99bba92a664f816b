# kubelet's probes need no rule: a pod's own node is always let in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: default-deny
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-control-plane
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nodeagent}
  policyTypes: [Ingress]
  ingress:
    - from:
        # Both, or anyone who can label a pod could let it in.
        - namespaceSelector:
            matchLabels: {nodeagent-caller: "true"}
          podSelector:
            matchLabels: {nodeagent-caller: "true"}
      ports:
        - {protocol: TCP, port: 7443}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-prometheus
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nodeagent}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports:
        - {protocol: TCP, port: 9464}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: to-dns
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nodeagent}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
---
# A second line behind the proxy's own rules: public addresses only, on the web's ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: to-allowed-hosts
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nodeagent}
  policyTypes: [Egress]
  egress:
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except:
              - 10.0.0.0/8
              - 100.64.0.0/10
              - 168.63.129.16/32 # Azure's host agent
              - 169.254.0.0/16
              - 172.16.0.0/12
              - 192.168.0.0/16
              - 198.18.0.0/15
              - 240.0.0.0/4
        - ipBlock:
            cidr: 2000::/3
      ports:
        - {protocol: TCP, port: 80}
        - {protocol: TCP, port: 443}
