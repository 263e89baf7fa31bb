{{- define "rayfleet.name" }}{{ .name | default "rayfleet-agent" }}{{ end }}
