{{- define "agent.labels" -}}
app.kubernetes.io/name: rayfleet-agent
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
