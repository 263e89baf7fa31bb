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
    verbs: [get, create]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [networking.k8s.io]
    resources: [ingresses]
    verbs: [get, list, watch, create, patch, delete]
  # Erasing a deleted RayCluster's keys from Redis.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, create, delete]
  # Ray's autoscaler gets an account of its own, and nobody can grant what they do not have.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get, create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles]
    verbs: [get, create]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings]
    verbs: [get, create, patch]
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  # The room in the cluster, and whether the claims that a spec names exist.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # Noticing KubeRay.
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [ray-operator-leader]
    verbs: [list, watch]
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
    verbs: [list, watch, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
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
