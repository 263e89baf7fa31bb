{{- $policy := .Values.networkPolicy }}
{{- if and $policy.rayNamespaces (not $policy.enabled) }}{{ fail "networkPolicy.rayNamespaces needs networkPolicy.enabled" }}{{ end }}
{{- range $policy.rayNamespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rayfleet-ray
  namespace: {{ quote . }}
  labels: {{- include "rayfleet.selector" $ | nindent 4 }}
spec:
  podSelector: &ray
    matchExpressions: [{key: ray.io/cluster, operator: Exists}]
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *ray
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
          podSelector:
            matchLabels: {app.kubernetes.io/instance: {{ quote $.Release.Name }}}
    {{- with $policy.metricsFrom }}
    - from: {{ toJson . }}
      ports:
        - port: metrics
    {{- end }}
{{- end }}
