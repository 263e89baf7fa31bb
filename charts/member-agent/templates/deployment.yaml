apiVersion: apps/v1
kind: Deployment
metadata:
  name: rayfleet-agent
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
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
            - --listen=[::]:8081
            - --wake-listen=[::]:8443
            - {{ printf "--cluster-domain=%s" .Values.clusterDomain | quote }}
            - {{ printf "--ray-operator=%s" .Values.rayOperator | quote }}
            {{- with .Values.featureGates }}
            {{- $gates := list }}
            {{- range $name, $isOn := . }}{{ $gates = append $gates (printf "%s=%v" $name $isOn) }}{{ end }}
            - {{ printf "--feature-gates=%s" (join "," $gates) | quote }}
            {{- end }}
            {{- range .Values.allowedNamespaces }}
            - {{ printf "--allow-namespace=%s" . | quote }}
            {{- end }}
            {{- range .Values.controlPlaneAddresses }}
            - {{ printf "--control-plane=%s" . | quote }}
            {{- end }}
            {{- range .Values.nodePools }}
            - {{ printf "--node-pool=%s" (toJson .) | quote }}
            {{- end }}
            {{- with .Values.expose.nodeAddress }}
            - {{ printf "--node-address=%s" . | quote }}
            {{- end }}
            {{- if .Values.expose.loadBalancer }}
            - --load-balancer
            {{- end }}
            {{- range .Values.expose.sourceRanges }}
            - {{ printf "--source-range=%s" . | quote }}
            {{- end }}
            {{- with .Values.expose.urlTemplate }}
            - {{ printf "--url-template=%s" . | quote }}
            {{- end }}
            {{- with .Values.expose.grpcUrlTemplate }}
            - {{ printf "--grpc-url-template=%s" . | quote }}
            {{- end }}
            {{- with .Values.expose.wakeAddress }}
            - {{ printf "--wake-address=%s" . | quote }}
            {{- end }}
          ports:
            - {name: ready, containerPort: 8081}
            - {name: wake, containerPort: 8443}
          readinessProbe:
            httpGet: {path: /healthz, port: ready}
            periodSeconds: 2
            timeoutSeconds: 3
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- if .Values.join.token }}
            - name: RAYFLEET_JOIN
              valueFrom:
                secretKeyRef: {name: rayfleet-agent-join, key: token}
          {{- end }}
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
