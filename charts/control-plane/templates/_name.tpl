{{- define "rayfleet.name" }}rayfleet-control-plane{{ end }}
