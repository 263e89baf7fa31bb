{{- if and .Values.watchNamespaces (eq .Values.rayOperator "auto") }}
{{- fail "with watchNamespaces the agent cannot see a KubeRay elsewhere: set rayOperator to builtin or external" }}
{{- end }}
{{- $gates := list }}
{{- range $name, $isOn := .Values.featureGates }}{{ $gates = append $gates (printf "%s=%v" $name $isOn) }}{{ end }}
{{- $expose := .Values.expose }}
{{- if and .Values.watchNamespaces (or .Values.allowedNamespaces .Values.nodePools) }}
{{- fail "watchNamespaces goes with neither allowedNamespaces nor nodePools" }}
{{- end }}
{{- if gt (len (compact (list $expose.nodeAddress $expose.loadBalancer $expose.urlTemplate))) 1 }}
{{- fail "set only one of expose.nodeAddress, expose.loadBalancer and expose.urlTemplate" }}
{{- end }}
{{- if and $expose.sourceRanges (not $expose.loadBalancer) }}{{ fail "expose.sourceRanges needs expose.loadBalancer" }}{{ end }}
{{- if and $expose.loadBalancerClass (not $expose.loadBalancer) }}{{ fail "expose.loadBalancerClass needs expose.loadBalancer" }}{{ end }}
{{- if and $expose.grpcUrlTemplate (not $expose.urlTemplate) }}{{ fail "expose.grpcUrlTemplate needs expose.urlTemplate" }}{{ end }}
{{- if and $expose.annotations (not (or $expose.nodeAddress $expose.loadBalancer)) }}
{{- fail "expose.annotations needs expose.nodeAddress or expose.loadBalancer" }}
{{- end }}
{{- if and $expose.plain (not (or $expose.nodeAddress $expose.loadBalancer)) }}
{{- fail "expose.plain needs expose.nodeAddress or expose.loadBalancer" }}
{{- end }}
{{- if and $expose.plain $expose.loadBalancer (not (or $expose.sourceRanges $expose.annotations)) }}
{{- fail "expose.plain would publish every model: set expose.sourceRanges, or expose.annotations that make the load balancers internal" }}
{{- end }}
{{- if and $expose.readyNodePort (not (or $expose.plain $expose.urlTemplate)) }}
{{- fail "expose.readyNodePort is for a load balancer of your own, which cannot pass the member ingress: set expose.plain=true" }}
{{- end }}
{{- $annotations := list }}
{{- range $key, $value := $expose.annotations }}{{ $annotations = append $annotations (printf "%s=%v" $key $value) }}{{ end }}
{{- $flags := dict
  "listen" "[::]:8081"
  "wake-listen" "[::]:8443"
  "cluster-domain" .Values.clusterDomain
  "ray-operator" .Values.rayOperator
  "batch-scheduler" .Values.batchScheduler
  "cluster-id-namespace" .Values.clusterIdNamespace
  "feature-gates" (join "," $gates)
  "allow-namespace" .Values.allowedNamespaces
  "accept-kinds" (join "," .Values.acceptedKinds | default "none")
  "no-logs" (not .Values.inspection.logs)
  "no-dashboard" (not .Values.inspection.dashboard)
  "watch-namespace" .Values.watchNamespaces
  "control-plane" .Values.controlPlaneAddresses
  "node-pool" .Values.nodePools
  "node-address" $expose.nodeAddress
  "load-balancer" $expose.loadBalancer
  "separate-ingress" true
  "plain" $expose.plain
  "source-range" $expose.sourceRanges
  "service-annotation" $annotations
  "load-balancer-class" $expose.loadBalancerClass
  "url-template" $expose.urlTemplate
  "grpc-url-template" $expose.grpcUrlTemplate
  "wake-address" $expose.wakeAddress
}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "rayfleet.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  selector:
    matchLabels: {{- include "rayfleet.selector" . | nindent 6 }}
  template: {{- include "rayfleet.pod" (list . .Values.join) | nindent 4 }}
            {{- include "rayfleet.flags" $flags | trim | nindent 12 }}
          ports:
            - {name: ready, containerPort: 8081}
            - {name: wake, containerPort: 8443}
            - {name: metrics, containerPort: 9090}
---
{{ include "rayfleet.companions" (list . .Values.replicas true (list "ready" "wake")) }}
