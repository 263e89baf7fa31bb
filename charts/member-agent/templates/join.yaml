{{- with .Values.join.token }}
apiVersion: v1
kind: Secret
metadata:
  name: rayfleet-agent-join
  labels: {{- include "agent.labels" $ | nindent 4 }}
stringData:
  token: {{ quote . }}
{{- end }}
