{{- /*
Running pods would refuse a bad configuration, but Helm would not hear of it, and the next pod
could not start. A pod that has failed stays, for its log.
*/ -}}
{{- if .Values.check }}
{{- $name := print (include "twinpath.name" .) "-check" }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{ include "twinpath.data" . }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- include "twinpath.podBasics" . | nindent 2 }}
  restartPolicy: Never
  # As the instance's, which needs no pod network on its nodes.
  hostNetwork: {{ eq .Values.mode "node" }}
  containers:
    - name: check
      {{- include "twinpath.image" . | nindent 6 }}
      args: [check, --config, /etc/twinpath/twinpath.toml]
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: config, mountPath: /etc/twinpath, readOnly: true}
        {{- range .Values.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: config, configMap: {name: {{ $name | quote }}}}
    {{- range .Values.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
