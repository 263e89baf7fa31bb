{{- $expose := .Values.expose }}
apiVersion: v1
kind: Service
metadata: {{- include "rayfleet.metadata" . | nindent 2 }}
{{- if $expose.plain }}
{{- include "agent.exposed" . }}
{{- else }}
spec:
  type: {{ if $expose.readyNodePort }}NodePort{{ else }}ClusterIP{{ end }}
{{- end }}
  selector: {{- include "rayfleet.selector" . | nindent 4 }}
  ports:
    - name: ready
      port: 8081
      targetPort: ready
      {{- with $expose.readyNodePort }}
      nodePort: {{ int . }}
      {{- end }}
    - {name: wake, port: 8443, targetPort: wake}
