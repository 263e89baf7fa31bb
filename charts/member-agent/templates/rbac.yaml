apiVersion: v1
kind: ServiceAccount
metadata:
  name: rayfleet-agent
  labels: {{- include "agent.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: rayfleet-agent
  labels: {{- include "agent.labels" . | nindent 4 }}
rules:
  - apiGroups: [ray.io]
    resources: [rayservices, rayclusters]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [ray.io]
    resources: [rayservices/status, rayclusters/status]
    verbs: [patch]
  # Some clusters require this of whoever sets blockOwnerDeletion.
  - apiGroups: [ray.io]
    resources: [rayservices/finalizers, rayclusters/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, patch]
  # Ray's authentication tokens.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: rayfleet-agent
  labels: {{- include "agent.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [rayfleet-agent-identity]
    verbs: [patch]
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: rayfleet-agent
  labels: {{- include "agent.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: rayfleet-agent}
subjects:
  - {kind: ServiceAccount, name: rayfleet-agent, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
