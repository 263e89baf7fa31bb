{{- include "rayfleet.definitions" . }}
