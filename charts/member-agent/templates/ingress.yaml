{{- $expose := .Values.expose }}
{{- $ingress := .Values.ingress }}
{{- if and (not $expose.plain) (not $expose.urlTemplate) (gt (int $ingress.replicas) 0) }}
{{- $listens := or $expose.nodeAddress $expose.loadBalancer }}
{{- $values := deepCopy .Values }}
{{- $_ := set $values "join" (dict "token" "" "existingSecret" "") }}
{{- $_ := set $values "extraArgs" list }}
{{- $_ := set $values "resources" $ingress.resources }}
{{- $root := dict "name" "rayfleet-ingress" "command" (list "rayfleet-agent" "ingress") "Values" $values "Release" .Release "Chart" .Chart "Capabilities" .Capabilities }}
{{- $flags := dict
  "listen" (empty $listens | ternary "" "[::]:7444")
  "agent" (printf "rayfleet-agent.%s.svc:8443" .Release.Namespace)
  "data-dir" "/var/lib/rayfleet/data"
  "watch-namespace" .Values.watchNamespaces
  "shutdown-delay" (printf "%ds" (int $ingress.shutdownDelaySeconds))
  "shutdown-limit" (printf "%ds" (int $ingress.shutdownLimitSeconds))
}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rayfleet.metadata" $root | nindent 2 }}
spec:
  replicas: {{ int $ingress.replicas }}
  # A new pod has time to open its tunnels before an old one stops.
  minReadySeconds: 3
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- include "rayfleet.selector" $root | nindent 6 }}
  template: {{- include "rayfleet.pod" (list $root dict) | nindent 4 }}
            {{- include "rayfleet.flags" $flags | trim | nindent 12 }}
          ports:
            - {name: link, containerPort: 7444}
            - {name: metrics, containerPort: 9090}
          volumeMounts:
            - {name: data, mountPath: /var/lib/rayfleet}
      terminationGracePeriodSeconds: {{ add $ingress.shutdownDelaySeconds $ingress.shutdownLimitSeconds 5 }}
      volumes:
        # It holds the member's key, which should not reach the node's disk.
        - {name: data, emptyDir: {medium: Memory}}
{{- if $listens }}
---
apiVersion: v1
kind: Service
metadata: {{- include "rayfleet.metadata" $root | nindent 2 }}
{{- include "agent.exposed" . }}
  selector: {{- include "rayfleet.selector" $root | nindent 4 }}
  ports:
    - {name: link, port: 7444, targetPort: link{{ with $expose.nodePort }}, nodePort: {{ int . }}{{ end }}}
{{- end }}
---
{{ include "rayfleet.companions" (list $root $ingress.replicas true (list "link")) }}

{{- $identity := "- {apiGroups: [''], resources: [secrets], resourceNames: [rayfleet-agent-identity], verbs: [list, watch]}" }}
{{- $proxies := "- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}" }}
{{- include "rayfleet.grant" (list $root "Role" "rayfleet-ingress" .Release.Namespace $identity) }}
{{- range .Values.watchNamespaces }}
{{- include "rayfleet.grant" (list $root "Role" "rayfleet-ingress-proxies" . $proxies) }}
{{- else }}
{{- include "rayfleet.grant" (list $root "ClusterRole" "rayfleet-ingress" "" $proxies) }}
{{- end }}
{{- end }}
