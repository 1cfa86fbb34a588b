#!/usr/bin/env bash
# Usage: generate.sh [API_DIRECTORY]
# Writes the stubs to fitdv1/. It needs protoc, protoc-gen-go and protoc-gen-go-grpc.
set -euo pipefail
here=$(realpath "$(dirname "$0")")
cd "${1:-$here/../../../api}"
options=module=example
for file in fitd/v1/*.proto; do options+=",M$file=example/fitdv1;fitdv1"; done
protoc --go_out="$options:$here" --go-grpc_out="$options:$here" fitd/v1/*.proto
