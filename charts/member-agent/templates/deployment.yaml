apiVersion: apps/v1
kind: Deployment
metadata:
  name: rayfleet-agent
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  # Two agents at once would both create pods.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "agent.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "agent.labels" . | nindent 8 }}
      annotations:
        checksum/join: {{ sha256sum .Values.join.token | quote }}
    spec:
      serviceAccountName: rayfleet-agent
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy | quote }}
          command: [rayfleet-agent]
          args:
            - {{ printf "--cluster-domain=%s" .Values.clusterDomain | quote }}
            {{- with .Values.expose.nodeAddress }}
            - {{ printf "--node-address=%s" . | quote }}
            {{- end }}
            {{- if .Values.expose.loadBalancer }}
            - --load-balancer
            {{- end }}
            {{- range .Values.expose.sourceRanges }}
            - {{ printf "--source-range=%s" . | quote }}
            {{- end }}
          {{- if .Values.join.token }}
          env:
            - name: RAYFLEET_JOIN
              valueFrom:
                secretKeyRef: {name: rayfleet-agent-join, key: token}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
