{{- define "rayfleet.name" }}rayfleet-agent{{ end }}
