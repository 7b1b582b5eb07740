{{/* The user's configuration, with the keys that the chart sets. It is parsed, never expanded. */}}
{{- define "twinpath.config" -}}
{{- $text := required "config is empty: pass a twinpath.toml with --set-file config=FILE" .Values.config -}}
{{- $config := fromToml $text -}}
{{- with $config.Error }}{{ fail (print "config is not TOML: " .) }}{{ end -}}
{{- if not (kindIs "slice" $config.interface) }}{{ fail "config has no [[interface]]" }}{{ end -}}

{{- $dataplane := $config.dataplane | default dict -}}
{{- $metrics := $config.metrics | default dict -}}
{{- range $key, $value := dict "on_stop" "node.onStop" "pin_dir" "node.pinDir" "state_dir" "node.stateDir" -}}
{{- if hasKey $dataplane $key -}}
{{- fail (printf "config has dataplane.%s: remove it, and use the value %s" $key $value) -}}
{{- end -}}
{{- end -}}
{{- if hasKey $metrics "listen" -}}
{{- fail "config has metrics.listen: remove it, and use the values metrics.address and metrics.port" -}}
{{- end -}}

{{- if eq .Values.mode "node" -}}
{{- $_ := set $dataplane "on_stop" .Values.node.onStop -}}
{{- /* At the node's own path, where `twinpath detach` on the node will look. */ -}}
{{- $_ = set $dataplane "state_dir" .Values.node.stateDir -}}
{{- /* The runtimes' AppArmor profiles forbid writing under /sys/fs. */ -}}
{{- $_ = set $dataplane "pin_dir" "/host/bpf" -}}
{{- end -}}
{{- if not (or .Values.userEngine $dataplane.placement) -}}
{{- $_ := set $dataplane "placement" "kernel" -}}
{{- end -}}
{{- $address := include "twinpath.metricsAddress" . -}}
{{- if contains ":" $address }}{{ $address = printf "[%s]" $address }}{{ end -}}
{{- $_ := set $metrics "listen" (printf "%s:%d" $address (int .Values.metrics.port)) -}}
{{- /* /healthz passes early in a start, which ends the startup probe, and fails after this time. */ -}}
{{- $_ = merge $metrics (dict "max_stall_seconds" (int .Values.startupSeconds)) -}}

{{- /* Pins, state and sockets are the node's, so two releases must not share a name. */ -}}
{{- $name := include "twinpath.shorten" (list (print .Release.Namespace "." .Release.Name) 32) -}}
{{- $name = $config.name | default $name | toString -}}
{{- if not (regexMatch "^[A-Za-z0-9_][A-Za-z0-9_.-]*$" $name) -}}
{{- fail (printf "config has the name %q: use letters, digits, `_`, `-` and `.`" $name) -}}
{{- end -}}
{{- $_ = set $config "name" $name -}}
{{- $_ = set $config "dataplane" $dataplane -}}
{{- $_ = set $config "metrics" $metrics -}}
{{- toToml $config -}}
{{- end -}}

{{/* A node's addresses may be public, so the port is open there only for a scraper that is named. */}}
{{- define "twinpath.metricsAddress" -}}
{{- $private := and (eq .Values.mode "node") (not .Values.metrics.serviceMonitor.enabled) -}}
{{- .Values.metrics.address | default (ternary "127.0.0.1" "0.0.0.0" $private) -}}
{{- end -}}

{{/* A digest of what a reload cannot change. It is in the pod's template, so it starts a rollout. */}}
{{- define "twinpath.restartKeys" -}}
{{- $config := include "twinpath.config" . | fromToml -}}
{{- $keys := pick $config "name" "metrics" -}}
{{- /* `on_stop` is here so that `helm upgrade --wait` returns only once it holds. */ -}}
{{- $_ := set $keys "dataplane" (pick $config.dataplane "sockets" "max_sessions" "on_stop" "wait" "cpus") -}}
{{- range $config.interface -}}
{{- $own := pick . "wait" "cpus" "attach" -}}
{{- if $own }}{{ $_ = set $keys (print "interface " .name) $own }}{{ end -}}
{{- if has "upf" (.chain | default list) -}}
{{- $_ = set $keys "upf" (pick ($config.upf | default dict) "n3" "n4" "max_sessions") -}}
{{- end -}}
{{- end -}}
{{- toJson $keys | sha256sum -}}
{{- end -}}

{{/* The body of a ConfigMap. */}}
{{- define "twinpath.data" -}}
data:
  twinpath.toml: {{ include "twinpath.config" . | quote }}
  {{- range $name, $text := .Values.files }}
  {{ $name | quote }}: {{ $text | quote }}
  {{- end }}
{{- with .Values.binaryFiles }}
binaryData: {{ toJson . }}
{{- end }}
{{- end -}}
