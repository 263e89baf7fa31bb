{{- $tls := not (empty .Values.tlsSecrets) }}
{{- $publish := .Values.publish }}
{{- $publishes := not (empty (or $publish.dns $publish.gateways)) }}
{{- if not (or $tls .Values.service.http $publishes) }}{{ fail "without service.http the gateway needs tlsSecrets, or something to publish" }}{{ end }}
{{- if and $publishes (ne (int .Values.replicas) 1) }}{{ fail "replicas that publish would overwrite each other: set replicas=1" }}{{ end }}
{{- $flags := dict
  "listen" (.Values.service.http | ternary "[::]:8080" "")
  "tunnel-listen" (empty .Values.tunnel.advertise | ternary "" "[::]:7444")
  "tunnel-advertise" .Values.tunnel.advertise
  "namespace" .Values.namespaces
  "declared-hosts-only" .Values.declaredHostsOnly
  "default-service" .Values.defaultService
  "behind-proxy" .Values.behindProxy
  "proxy-protocol" .Values.proxyProtocol
  "trusted-proxy" .Values.trustedProxies
  "publish-dns" $publish.dns
  "dns-ttl" ($publish.dns | ternary (printf "%ds" (int $publish.ttlSeconds)) "")
  "publish-route" $publish.gateways
  "publish-drain" ($publishes | ternary (printf "%ds" (int $publish.drainSeconds)) "")
  "data-dir" "/var/lib/rayfleet/data"
  "tls-listen" ($tls | ternary "[::]:8443" "")
  "tls-dir" ($tls | ternary "/etc/rayfleet/tls" "")
  "control-plane" .Values.controlPlaneAddresses
  "region" .Values.region
  "hosted-in" .Values.hostedIn
  "shutdown-delay" (printf "%ds" (int .Values.shutdownDelaySeconds))
  "shutdown-limit" (printf "%ds" (int .Values.shutdownLimitSeconds))
}}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "rayfleet.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: rayfleet-gateway-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "rayfleet.selector" . | nindent 6 }}
  volumeClaimTemplates:
    - {{- include "rayfleet.claim" . | nindent 6 }}
  template: {{- include "rayfleet.pod" (list . .Values.join) | nindent 4 }}
            {{- include "rayfleet.flags" $flags | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: https, containerPort: 8443}
            - {name: tunnel, containerPort: 7444}
            - {name: metrics, containerPort: 9090}
          volumeMounts:
            - {name: data, mountPath: /var/lib/rayfleet}
            {{- range $index, $_ := .Values.tlsSecrets }}
            - {name: tls-{{ $index }}, mountPath: /etc/rayfleet/tls/{{ $index }}, readOnly: true}
            {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.shutdownDelaySeconds .Values.shutdownLimitSeconds 5 }}
      volumes:
        {{- range $index, $name := .Values.tlsSecrets }}
        - {name: tls-{{ $index }}, secret: {secretName: {{ quote $name }}}}
        {{- end }}
---
{{ include "rayfleet.companions" (list . .Values.replicas $publishes (list "http" "https" "tunnel")) }}
