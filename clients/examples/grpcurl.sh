#!/usr/bin/env bash
# Usage: grpcurl.sh [ADDRESS]
# Uploads a table of y = 2x + 1, fits a model to it and predicts, with grpcurl alone.
set -euo pipefail
address=${1:-127.0.0.1:50051}

call() { grpcurl -plaintext -H "authorization: Bearer ${FITD_TOKEN:-none}" -d @ "$address" "fitd.v1.$1"; }
field() { grep "\"$1\":" | tail -1 | cut -d'"' -f4; }

table=$'x,y\n-3,-5\n-1,-1\n1,3\n3,7'
dataset=$(call DatasetService/UploadDataset <<END | field id
{"header": {"file": {"size_bytes": ${#table}, "options": {"target": ["y"]}}}}
{"chunk": "$(printf %s "$table" | base64 --wrap 0)"}
END
)

model='{\"class_name\": \"Sequential\", \"config\": {\"layers\": [{\"class_name\": \"Dense\", \"config\": {\"units\": 1}}]}}'
job=$(call JobService/Fit <<END | tee >(grep --line-buffered '"value"' >&2) | field jobId
{"model": {"json": "$model"}, "compile": {"optimizer": "sgd", "loss": "mse"},
 "data": {"dataset_id": "$dataset"}, "batch_size": 1, "epochs": 100}
END
)

call PredictionService/Predict <<END
{"model": {"job_id": "$job"}, "as_values": true,
 "data": {"tensors": {"x": [{"shape": [1, 1], "values": [10]}]}}}
END
