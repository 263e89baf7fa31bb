{{- define "rayfleet.name" }}rayfleet-gateway{{ end }}
