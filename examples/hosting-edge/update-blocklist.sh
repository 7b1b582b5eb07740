#!/bin/sh
# Usage: update-blocklist.sh URL FILE [--name INSTANCE]
#
# Replaces FILE by the list at URL, and reloads twinpath. After any failure FILE is as it was.
set -eu
[ $# -ge 2 ] || { echo "usage: $0 URL FILE [--name INSTANCE]" >&2; exit 2; }
url=$1 list=$2
shift 2

# Beside the list, so that each `mv` is one rename, and no reader sees half a file.
work=$(mktemp -d "$list.XXXXXX")
trap 'rm -rf "$work"' EXIT
trap 'exit 1' HUP INT TERM

curl --fail --silent --show-error --location --max-time 300 --output "$work/download" "$url"

# A stranger's list may hold only addresses: an `allow` or an `include` there would be obeyed.
sed -e 's/[#;].*//' -e 's/[[:space:]]*$//' -e 's/^[[:space:]]*//' -e '/^$/d' "$work/download" >"$work/new"
if LC_ALL=C grep -aqvE '^[0-9A-Fa-f]*[.:][0-9A-Fa-f.:]*(/[1-9][0-9]*)?$' "$work/new"; then
	echo "$url has a line that is no address or prefix, or blocks everything" >&2
	exit 1
fi
[ -s "$work/new" ] || { echo "$url lists no address" >&2; exit 1; }

chmod 644 "$work/new"
sync "$work/new"
ln "$list" "$work/old"
mv "$work/new" "$list"
if ! twinpath reload "$@"; then
	mv "$work/old" "$list"
	exit 1
fi
