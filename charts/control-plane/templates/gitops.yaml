{{- define "gitops.rulesForObjects" }}
- apiGroups: [rayfleet.dev]
  resources: [fleetservices]
  verbs: [list, watch, patch]
- apiGroups: [rayfleet.dev]
  resources: [fleetservices/status]
  verbs: [patch]
# Whether an object is being deleted only because its namespace is.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [get]
{{- end }}

{{- define "gitops.rulesForTheCluster" }}
- apiGroups: [apiextensions.k8s.io]
  resources: [customresourcedefinitions]
  resourceNames: [fleetservices.rayfleet.dev]
  verbs: [get]
{{- if not .Values.gitops.namespaces }}{{ include "gitops.rulesForObjects" . }}{{ end }}
{{- end }}

{{- if .Values.gitops.enabled }}
{{- include "rayfleet.definitions" . }}
{{- include "rayfleet.grant" (list . "ClusterRole" "rayfleet-control-plane" "" (include "gitops.rulesForTheCluster" .)) }}
{{- range .Values.gitops.namespaces }}
{{- include "rayfleet.grant" (list $ "Role" "rayfleet-control-plane" . (include "gitops.rulesForObjects" $)) }}
{{- end }}
{{- end }}
