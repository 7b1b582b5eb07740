{{/* Of the release's objects. There is room for a suffix. */}}
{{- define "twinpath.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (and (contains "twinpath" $name) (regexMatch "^[a-z]" $name)) -}}
{{- $name = print "twinpath-" $name -}}
{{- end -}}
{{- include "twinpath.shorten" (list $name 57) -}}
{{- end -}}

{{/* Takes a name and a length. Names that differ still do. */}}
{{- define "twinpath.shorten" -}}
{{- $name := first . -}}
{{- if le (len $name) (last .) -}}
{{- $name -}}
{{- else -}}
{{- trunc (int (sub (last .) 9)) $name }}-{{ sha256sum $name | trunc 8 -}}
{{- end -}}
{{- end -}}

{{- define "twinpath.selector" -}}
app.kubernetes.io/name: twinpath
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "twinpath.metadata" -}}
name: {{ include "twinpath.name" . | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "twinpath.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service | quote }}
{{- end -}}
