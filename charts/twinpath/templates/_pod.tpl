{{- define "twinpath.image" -}}
{{- $repository := required "image.repository is empty: name where you have pushed the image" .Values.image.repository -}}
image: {{ print $repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end -}}

{{/* What the instance's pods and the check's have in common. */}}
{{- define "twinpath.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- range $key, $value := pick .Values "imagePullSecrets" "nodeSelector" "tolerations" "priorityClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "twinpath.probe" -}}
httpGet:
  path: {{ first . }}
  port: metrics
  {{- with include "twinpath.metricsAddress" (last .) }}
  {{- if not (has . (list "0.0.0.0" "::")) }}
  host: {{ . | quote }}
  {{- end }}
  {{- end }}
timeoutSeconds: 5
{{- end -}}

{{/* The template of the instance's pods. */}}
{{- define "twinpath.pod" -}}
{{- $onNode := eq .Values.mode "node" -}}
{{- $annotations := dict "checksum/restart-keys" (include "twinpath.restartKeys" .) -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if not $onNode -}}
{{- if not .Values.multus.networks }}{{ fail "multus.networks is empty: name a network for each interface" }}{{ end -}}
{{- $networks := list -}}
{{- $devices := dict -}}
{{- range .Values.multus.networks -}}
{{- $networks = append $networks (omit . "resource") -}}
{{- with .resource }}{{ $_ := set $devices . (add1 (get $devices . | default 0)) }}{{ end -}}
{{- end -}}
{{- $_ := set $annotations "k8s.v1.cni.cncf.io/networks" (toJson $networks) -}}
{{- $resources = merge $resources (dict "limits" $devices) -}}
{{- end -}}
metadata:
  labels: {{ merge (include "twinpath.selector" . | fromYaml) (.Values.podLabels | default dict) | toJson }}
  annotations: {{ merge $annotations (.Values.podAnnotations | default dict) | toJson }}
spec:
  {{- include "twinpath.podBasics" . | nindent 2 }}
  hostNetwork: {{ $onNode }}
  affinity: {{ .Values.affinity | default dict | toJson }}
  securityContext: {{ .Values.podSecurityContext | default dict | toJson }}
  containers:
    - name: twinpath
      {{- include "twinpath.image" . | nindent 6 }}
      args: [run, --watch, --config, /etc/twinpath/twinpath.toml]
      env:
        - {name: TWINPATH_LOG, value: {{ .Values.logLevel }}}
        {{- if .Values.setSysctls }}
        - {name: TWINPATH_SYSCTL_DIR, value: /host/sysctl}
        {{- end }}
      ports:
        - {name: metrics, containerPort: {{ int .Values.metrics.port }}}
      startupProbe:
        {{- include "twinpath.probe" (list "/healthz" .) | nindent 8 }}
        periodSeconds: 2
        failureThreshold: {{ div (int .Values.startupSeconds) 2 }}
      livenessProbe:
        {{- include "twinpath.probe" (list "/healthz" .) | nindent 8 }}
      readinessProbe:
        {{- include "twinpath.probe" (list "/readyz" .) | nindent 8 }}
        periodSeconds: 2
      resources: {{ toJson $resources }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext:
        # Kubernetes gives added capabilities to root alone.
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          add: [BPF, PERFMON, NET_ADMIN{{ if .Values.userEngine }}, NET_RAW, IPC_LOCK{{ end }}]
      volumeMounts:
        - {name: config, mountPath: /etc/twinpath, readOnly: true}
        - {name: run, mountPath: /run/twinpath}
        - {name: state, mountPath: {{ ternary .Values.node.stateDir "/var/lib/twinpath" $onNode | quote }}}
        {{- if $onNode }}
        - {name: pins, mountPath: /host/bpf}
        {{- end }}
        {{- if .Values.userEngine }}
        - {name: tun, mountPath: /dev/net/tun}
        {{- end }}
        {{- if .Values.setSysctls }}
        - {name: sysctl, mountPath: /host/sysctl/net}
        {{- end }}
        {{- range .Values.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: config, configMap: {name: {{ include "twinpath.name" . | quote }}}}
    {{- if $onNode }}
    # The node's, so that its lock keeps a second pod and `twinpath detach` out.
    - {name: run, hostPath: {path: /run/twinpath, type: DirectoryOrCreate}}
    - {name: state, hostPath: {path: {{ .Values.node.stateDir | quote }}, type: DirectoryOrCreate}}
    - {name: pins, hostPath: {path: {{ .Values.node.pinDir | quote }}, type: Directory}}
    {{- else }}
    # Nothing is pinned: a program would go back to the node with its virtual function.
    - {name: run, emptyDir: {medium: Memory}}
    - {name: state, emptyDir: {}}
    {{- end }}
    {{- if .Values.userEngine }}
    - {name: tun, hostPath: {path: /dev/net/tun, type: CharDevice}}
    {{- end }}
    {{- if .Values.setSysctls }}
    # It shows the network namespace of whoever looks.
    - {name: sysctl, hostPath: {path: /proc/sys/net, type: Directory}}
    {{- end }}
    {{- range .Values.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end -}}
