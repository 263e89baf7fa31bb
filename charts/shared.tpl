{{/* What the three charts share. Each has a link to this file, and defines "rayfleet.name". */}}

{{- define "rayfleet.selector" -}}
app.kubernetes.io/name: {{ include "rayfleet.name" . }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rayfleet.metadata" -}}
name: {{ include "rayfleet.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "rayfleet.selector" . | nindent 2 }}
{{- end }}

{{/* A map of flags to their values. A list repeats its flag, and what is empty or false is left out. */}}
{{- define "rayfleet.flags" -}}
{{- range $flag, $value := . }}
{{- range (kindIs "slice" $value | ternary $value (list $value)) }}
{{- if and (kindIs "bool" .) . }}
- --{{ $flag }}
{{- else if . }}
- {{ printf "--%s=%s" $flag (kindIs "map" . | ternary (toJson .) (toString .)) | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* The start of a pod template, up to its one container's arguments. Takes the root, and what a restart depends on. */}}
{{- define "rayfleet.pod" -}}
{{- $secrets := index . 1 }}
{{- with index . 0 -}}
metadata:
  labels: {{- merge (include "rayfleet.selector" . | fromYaml) .Values.podLabels | toYaml | nindent 4 }}
  annotations: {{- merge (dict "checksum/secrets" (toJson $secrets | sha256sum)) .Values.podAnnotations | toYaml | nindent 4 }}
spec:
  serviceAccountName: {{ include "rayfleet.name" . }}
  enableServiceLinks: false
  {{- /* OpenShift gives each namespace its own ids, and refuses any other. */}}
  {{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}
  securityContext: {{ omit .Values.podSecurityContext "runAsUser" "runAsGroup" "fsGroup" | toJson }}
  {{- else }}
  securityContext: {{ toJson .Values.podSecurityContext }}
  {{- end }}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- with get (index $ 0).Values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  topologySpreadConstraints:
    {{- range $key := .Values.spreadBy }}
    - topologyKey: {{ quote $key }}
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "rayfleet.selector" (index $ 0) | nindent 10 }}
    {{- end }}
  containers:
    - name: {{ include "rayfleet.name" . | trimPrefix "rayfleet-" }}
      image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
      resources: {{ toJson .Values.resources }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      readinessProbe:
        httpGet: {path: /readyz, port: metrics}
        periodSeconds: 2
        timeoutSeconds: 3
      livenessProbe:
        httpGet: {path: /healthz, port: metrics}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      env:
        - name: POD_NAME
          valueFrom:
            fieldRef: {fieldPath: metadata.name}
        - {name: RAYFLEET_LOG, value: {{ quote .Values.log.filter }}}
        {{- with .Values.join }}
        {{- if or .token .existingSecret }}
        - name: RAYFLEET_JOIN
          valueFrom:
            secretKeyRef:
              name: {{ .existingSecret | default (printf "%s-join" (include "rayfleet.name" (index $ 0))) | quote }}
              key: token
        {{- end }}
        {{- else }}
        - {name: RAYFLEET_CONFIG, value: {{ printf "/var/lib/rayfleet/%s/admin.yaml" .Values.volume.folder | quote }}}
        {{- end }}
        {{- range .Values.env }}
        - {{ toJson . }}
        {{- end }}
      command: {{ .command | default (list (include "rayfleet.name" .)) | toJson }}
      args:
        - --metrics-listen=[::]:9090
        {{- include "rayfleet.flags" (dict "log-format" .Values.log.format "otlp-endpoint" .Values.otlpEndpoint) | trim | nindent 8 }}
        {{- range .Values.extraArgs }}
        - {{ quote . }}
        {{- end }}
{{- end }}
{{- end }}

{{/* The objects that every chart has. Takes the root, the number of replicas, whether it calls Kubernetes, and its ports besides metrics. */}}
{{- define "rayfleet.companions" -}}
{{- $replicas := index . 1 }}
{{- $callsKubernetes := index . 2 }}
{{- $ports := index . 3 }}
{{- with index . 0 -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "rayfleet.metadata" . | nindent 2 }}
automountServiceAccountToken: {{ $callsKubernetes }}
---
# A name for each pod, and a way to its metrics that no load balancer exposes.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "rayfleet.name" . }}-pods
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rayfleet.selector" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "rayfleet.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
{{- if and .Values.disruptionBudget (gt (int $replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "rayfleet.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "rayfleet.selector" . | nindent 6 }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "rayfleet.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "rayfleet.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: {{ quote .Release.Name }}}
    - from: {{ toJson .Values.networkPolicy.from }}
      ports:
        {{- range $ports }}
        - port: {{ . }}
        {{- end }}
    {{- with .Values.networkPolicy.metricsFrom }}
    - from: {{ toJson . }}
      ports:
        - port: metrics
    {{- end }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "rayfleet.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson .Values.serviceMonitor.labels }}
spec:
  selector:
    matchLabels: {{- include "rayfleet.selector" . | nindent 6 }}
  endpoints:
    - {port: metrics, interval: {{ quote .Values.serviceMonitor.interval }}}
{{- end }}
{{- if and .Values.join .Values.join.token }}
{{- if .Values.join.existingSecret }}{{ fail "set join.token or join.existingSecret, not both" }}{{ end }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "rayfleet.name" . }}-join
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "rayfleet.selector" . | nindent 4 }}
data:
  token: {{ b64enc .Values.join.token | quote }}
{{- end }}
{{- end }}
{{- end }}

{{/* A Service before a control plane or a gateway, without its ports. Takes the root, a name and the settings. */}}
{{- define "rayfleet.service" -}}
{{- $root := index . 0 }}
{{- $service := index . 2 -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ index . 1 }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- include "rayfleet.selector" $root | nindent 4 }}
  annotations: {{ toJson $service.annotations }}
spec:
  type: {{ $service.type }}
  {{- with $service.sourceRanges }}
  {{- if ne $service.type "LoadBalancer" }}{{ fail "service.sourceRanges needs the type LoadBalancer" }}{{ end }}
  loadBalancerSourceRanges: {{ toJson . }}
  {{- end }}
  selector: {{- include "rayfleet.selector" $root | nindent 4 }}
{{- end }}

{{- define "rayfleet.claim" -}}
metadata: {name: data}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.volume.size }}}
{{- end }}

{{/* Takes the root, a kind (Role or ClusterRole), a name, a namespace, and the rules. */}}
{{- define "rayfleet.grant" -}}
{{- $root := index . 0 }}
{{- $kind := index . 1 }}
{{- $metadata := dict "name" (index . 2) "labels" (include "rayfleet.selector" $root | fromYaml) }}
{{- with index . 3 }}{{ $_ := set $metadata "namespace" . }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{- index . 4 | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $metadata.name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "rayfleet.name" $root }}, namespace: {{ quote $root.Release.Namespace }}}
{{- end }}

{{/*
Not in crds/, from where Helm would apply them over KubeRay's, and never upgrade them. They outlast the release,
since deleting a CRD deletes every object of its kind.
*/}}
{{- define "rayfleet.definitions" -}}
{{- range $path, $_ := .Files.Glob "definitions/*.yaml" }}
{{- $crd := $.Files.Get $path | fromYaml }}
{{- $isWanted := ne $.Values.crds "never" }}
{{- if and (eq $.Values.crds "auto") ($.Capabilities.APIVersions.Has (printf "%s/v1/%s" $crd.spec.group $crd.spec.names.kind)) }}
{{- $live := lookup $crd.apiVersion $crd.kind "" $crd.metadata.name }}
{{- $marks := dig "metadata" "annotations" dict $live }}
{{- $isOfThisRelease := and (eq (get $marks "meta.helm.sh/release-name") $.Release.Name) (eq (get $marks "meta.helm.sh/release-namespace") $.Release.Namespace) }}
{{- $isWanted = and $isOfThisRelease (not (hasKey $marks "controller-gen.kubebuilder.io/version")) }}
{{- /* Under Argo CD nothing can be looked up, and only Ray's kinds could be somebody else's. */}}
{{- $isWanted = or $isWanted (and (empty $live) (ne $crd.spec.group "ray.io")) }}
{{- end }}
{{- if $isWanted }}
{{- $kept := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false" }}
{{- $_ := set $crd.metadata "annotations" $kept }}
---
{{ toYaml $crd }}
{{- end }}
{{- end }}
{{- end }}
