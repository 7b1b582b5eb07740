apiVersion: v1
kind: Service
metadata:
  {{- include "twinpath.metadata" . | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "twinpath.selector" . | nindent 4 }}
  ports:
    - {name: metrics, port: {{ int .Values.metrics.port }}, targetPort: metrics}
{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
{{- $metadata := include "twinpath.metadata" $ | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ merge $metadata (dict "labels" .labels) | toJson }}
spec:
  selector:
    matchLabels:
      {{- include "twinpath.selector" $ | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .interval | quote }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
{{- end }}
