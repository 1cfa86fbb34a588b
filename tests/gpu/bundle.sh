#!/usr/bin/env bash
# Usage: bundle.sh BUILD_DIRECTORY TOOLCHAIN_DIRECTORY
# Packs fitd-gpu, the CUDA module, the toolchain's libraries that they need and the sources, so that
# they run wherever they are unpacked.
set -euo pipefail
build=$1 toolchain=$2
limit=$((60 << 20))
if [[ ! -e $build/lib/libfitd_cuda.so ]]; then
    echo "There is nothing to bundle: this build has no CUDA back end." >&2
    exit 1
fi

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
top=$stage/fitd-gpu
mkdir -p "$top"/{bin,lib,source}
cp "$build/bin/fitd-gpu" "$top/bin"
cp "$build/lib/libfitd_cuda.so" "$top/lib"
cp tests/gpu/check.sh "$top"
git ls-files -z | xargs -0 cp --parents --target-directory "$top/source"

for file in "$top/bin/fitd-gpu" "$top/lib/libfitd_cuda.so"; do
    while read -r name _ path _; do
        if [[ $path == "$toolchain"/* ]]; then cp "$path" "$top/lib/$name"; fi
    done < <(ldd "$file")
    echo "file(RPATH_SET FILE \"$file\" NEW_RPATH \"\$ORIGIN/../lib\")" >"$stage/relocate.cmake"
    cmake -P "$stage/relocate.cmake" >/dev/null
done
strip --strip-debug "$top"/{bin,lib}/*

bundle=$build/fitd-gpu.tar.xz
tar --create --xz --file "$bundle" --directory "$stage" fitd-gpu
bytes=$(stat --format %s "$bundle")
echo "$bundle has $((bytes >> 20)) MiB. Unpack it on the GPU's machine, and run fitd-gpu/check.sh."
if ((bytes > limit)); then
    echo "That is more than $((limit >> 20)) MiB." >&2
    exit 1
fi
