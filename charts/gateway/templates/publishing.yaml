{{- define "gateway.rulesForPublishing" }}
{{- if .dns }}
- {apiGroups: [externaldns.k8s.io], resources: [dnsendpoints], verbs: [list, create, patch, delete]}
{{- end }}
{{- if .gateways }}
- {apiGroups: [gateway.networking.k8s.io], resources: [httproutes], verbs: [list, create, patch, delete]}
- {apiGroups: [""], resources: [services], verbs: [list, create, patch, delete]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, create, patch, delete]}
{{- end }}
{{- end }}

{{- with include "gateway.rulesForPublishing" .Values.publish }}
{{- include "rayfleet.grant" (list $ "Role" "rayfleet-gateway" $.Release.Namespace .) }}
{{- end }}
