{{- $etcd := .Values.etcd }}
{{- $isOnEtcd := not (empty $etcd.endpoints) }}
{{- $replicas := $isOnEtcd | ternary (int $etcd.replicas) 1 }}
{{- if and $etcd.peerAddress (gt $replicas 1) }}{{ fail "etcd.peerAddress is one replica's: set etcd.replicas to 1" }}{{ end }}
{{- if and $isOnEtcd .Values.hostedIn }}{{ fail "hostedIn is for the one replica on a volume, not for etcd" }}{{ end }}
{{- if and $isOnEtcd (not (or .Values.sealKey.value .Values.sealKey.existingSecret)) }}
{{- fail "with etcd the replicas need one key to seal the CA's key: set sealKey.value or sealKey.existingSecret" }}
{{- end }}
{{- $own := "rayfleet-control-plane" }}
{{- $inline := dict }}
{{- with .Values.sealKey.value }}{{ $_ := set $inline "key" (b64enc .) }}{{ end }}
{{- with $etcd.password }}{{ $_ := set $inline "password" (b64enc .) }}{{ end }}
{{- with .Values.oidc }}{{ $_ := set $inline "oidc.json" (toJson . | b64enc) }}{{ end }}
{{- with .Values.tenants }}{{ $_ := set $inline "tenants.json" (toJson . | b64enc) }}{{ end }}
{{- $flags := dict
  "listen" "[::]:7443"
  "data-dir" (printf "/var/lib/rayfleet/%s" (required "volume.folder is missing" .Values.volume.folder))
  "advertise" (.Values.advertise | default (printf "%s.%s.svc:%d" $own .Release.Namespace (int .Values.service.port)))
  "hosted-in" .Values.hostedIn
  "gitops" .Values.gitops.enabled
  "gitops-namespace" (.Values.gitops.enabled | ternary .Values.gitops.namespaces list)
  "etcd" (join "," $etcd.endpoints)
  "etcd-prefix" $etcd.prefix
  "etcd-user" $etcd.user
  "peer-address" ($isOnEtcd | ternary ($etcd.peerAddress | default (printf "$(POD_NAME).%s-pods.%s.svc:7443" $own .Release.Namespace)) "")
}}
{{- /* Each is a flag, the Secret that has its file, and the key there. */}}
{{- $files := list
  (list "key-file" (.Values.sealKey.existingSecret | default (hasKey $inline "key" | ternary $own "")) "key")
  (list "etcd-password-file" ($etcd.existingPasswordSecret | default (hasKey $inline "password" | ternary $own "")) "password")
  (list "oidc" (hasKey $inline "oidc.json" | ternary $own "") "oidc.json")
  (list "tenants" (hasKey $inline "tenants.json" | ternary $own "") "tenants.json")
  (list "etcd-ca" $etcd.caSecret "ca.crt")
  (list "etcd-cert" $etcd.clientSecret "tls.crt")
  (list "etcd-key" $etcd.clientSecret "tls.key")
  (list "ca-cert" .Values.caSecret "tls.crt")
  (list "ca-key" .Values.caSecret "tls.key")
}}
{{- $sources := list }}
{{- range $file := $files }}
{{- with index $file 1 }}
{{- $_ := set $flags (first $file) (printf "/etc/rayfleet/%s" (first $file)) }}
{{- $sources = append $sources (dict "secret" (dict "name" . "items" (list (dict "key" (last $file) "path" (first $file))))) }}
{{- end }}
{{- end }}
{{- with .Values.tlsSecret }}
{{- $_ := set $flags "tls-dir" "/etc/rayfleet/tls" }}
{{- $items := list (dict "key" "tls.crt" "path" "tls/tls.crt") (dict "key" "tls.key" "path" "tls/tls.key") }}
{{- $sources = append $sources (dict "secret" (dict "name" . "items" $items)) }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "rayfleet.metadata" . | nindent 2 }}
spec:
  replicas: {{ $replicas }}
  serviceName: rayfleet-control-plane-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "rayfleet.selector" . | nindent 6 }}
  {{- if not $isOnEtcd }}
  volumeClaimTemplates:
    - {{- include "rayfleet.claim" . | nindent 6 }}
  {{- end }}
  template: {{- include "rayfleet.pod" (list . $inline) | nindent 4 }}
            {{- include "rayfleet.flags" $flags | trim | nindent 12 }}
          ports:
            - {name: api, containerPort: 7443}
            - {name: metrics, containerPort: 9090}
          volumeMounts:
            - {name: data, mountPath: /var/lib/rayfleet}
            - {name: secrets, mountPath: /etc/rayfleet, readOnly: true}
      volumes:
        - {name: secrets, projected: {sources: {{ toJson $sources }}}}
        {{- if $isOnEtcd }}
        - {name: data, emptyDir: {}}
        {{- end }}
---
{{ include "rayfleet.service" (list . $own .Values.service) }}
  ports:
    - {name: api, port: {{ int .Values.service.port }}, targetPort: api{{ with .Values.service.nodePort }}, nodePort: {{ int . }}{{ end }}}
{{- if $inline }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "rayfleet.metadata" . | nindent 2 }}
data: {{ toJson $inline }}
{{- end }}
---
{{ include "rayfleet.companions" (list . $replicas .Values.gitops.enabled (list "api")) }}
