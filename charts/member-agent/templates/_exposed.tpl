{{/* The start of a Service that is exposed as `expose` says, from its annotations up to its selector. */}}
{{- define "agent.exposed" -}}
{{- $expose := .Values.expose }}
  annotations: {{ toJson $expose.annotations }}
spec:
  type: {{ $expose.loadBalancer | ternary "LoadBalancer" "NodePort" }}
  {{- with $expose.sourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  {{- with $expose.loadBalancerClass }}
  loadBalancerClass: {{ quote . }}
  {{- end }}
{{- end }}
