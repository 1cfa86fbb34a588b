#!/usr/bin/env bash
# Tests and times the CUDA back end on a real GPU. It runs from the top of the unpacked bundle that
# `./run gpu-bundle` makes, and needs a driver, cuBLASLt 13 and cuDNN 9.
set -uo pipefail
cd "$(dirname "$0")" || exit

# The libraries may be the system's, a toolkit's, or those of NVIDIA's Python packages.
libraries=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${CUDA_HOME:-/usr/local/cuda}/lib64
while read -r package; do
    libraries+=:$package/cu13/lib:$package/cudnn/lib
done < <(python3 -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null)

# The time limits add up to less than 8 minutes.
failed=0
limited() {
    timeout --kill-after 2 "$@" && return
    echo "FAILED with status $?: ${*:2}"
    failed=1
}
fitd_gpu() { LD_LIBRARY_PATH=$libraries limited "$1" bin/fitd-gpu "${@:2}"; }

has_torch=0
timeout 30 python3 -c 'import torch; exit(not torch.cuda.is_available())' 2>/dev/null && has_torch=1

# compare WORKLOAD STEPS EPOCHS
compare() {
    fitd_gpu 60 time "$@"
    if ((has_torch)); then
        limited 60 python3 source/tests/gpu/time_torch.py "$@"
    else
        echo "  PyTorch is not timed: python3 has none that can use a GPU"
    fi
}

timeout 10 nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null
fitd_gpu 180 selftest
compare mobilenet 32 16
compare mlp 1024 6
exit $failed
