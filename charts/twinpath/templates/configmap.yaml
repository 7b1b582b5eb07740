apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "twinpath.metadata" . | nindent 2 }}
{{ include "twinpath.data" . }}
