apiVersion: v1
kind: Service
metadata: {{- include "rayfleet.metadata" . | nindent 2 }}
spec:
  {{- $expose := .Values.expose }}
  type: {{ if $expose.loadBalancer }}LoadBalancer{{ else if or $expose.nodeAddress $expose.readyNodePort }}NodePort{{ else }}ClusterIP{{ end }}
  {{- with $expose.sourceRanges }}
  loadBalancerSourceRanges: {{ toJson . }}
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
