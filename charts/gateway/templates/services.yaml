{{- $service := deepCopy .Values.service }}
{{- if and (eq $service.type "LoadBalancer") (empty $service.sourceRanges) }}
{{- if eq (dig "spec" "type" "" (lookup "v1" "Service" .Release.Namespace "rayfleet-gateway")) "LoadBalancer" }}
{{- fail "this would take away the gateway's load balancer: set service.sourceRanges to who may reach it, or service.type=ClusterIP" }}
{{- end }}
{{- $_ := set $service "type" "ClusterIP" }}
{{- end }}
{{- if or $service.http .Values.tlsSecrets }}
{{ include "rayfleet.service" (list . "rayfleet-gateway" $service) }}
  {{- if eq $service.type "LoadBalancer" }}
  externalTrafficPolicy: {{ $service.externalTrafficPolicy | quote }}
  {{- end }}
  ports:
    {{- if $service.http }}
    - {name: http, port: {{ int $service.port }}, targetPort: http{{ with $service.nodePort }}, nodePort: {{ int . }}{{ end }}}
    {{- end }}
    {{- if .Values.tlsSecrets }}
    - {name: https, port: {{ int $service.tlsPort }}, targetPort: https{{ with $service.tlsNodePort }}, nodePort: {{ int . }}{{ end }}}
    {{- end }}
{{- end }}
{{- if .Values.tunnel.advertise }}
{{- $tunnel := .Values.tunnel.service }}
---
{{ include "rayfleet.service" (list . "rayfleet-gateway-tunnel" $tunnel) }}
  # A replica becomes ready only once its members have dialled it.
  publishNotReadyAddresses: true
  ports:
    - {name: tunnel, port: {{ int $tunnel.port }}, targetPort: tunnel{{ with $tunnel.nodePort }}, nodePort: {{ int . }}{{ end }}}
{{- end }}
