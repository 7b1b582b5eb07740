apiVersion: apps/v1
kind: {{ eq .Values.mode "node" | ternary "DaemonSet" "Deployment" }}
metadata:
  {{- include "twinpath.metadata" . | nindent 2 }}
spec:
  {{- if eq .Values.mode "node" }}
  updateStrategy: {{ toJson .Values.node.updateStrategy }}
  {{- else }}
  replicas: {{ int .Values.multus.replicas }}
  {{- with .Values.multus.strategy }}
  strategy: {{ eq (.type | default "") "Recreate" | ternary (pick . "type") . | toJson }}
  {{- end }}
  {{- end }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  selector:
    matchLabels:
      {{- include "twinpath.selector" . | nindent 6 }}
  template:
    {{- include "twinpath.pod" . | nindent 4 }}
