# shellcheck shell=bash
# Installs the environments that ./run needs, without root. Each lives outside the checkout under a
# name made from the files that define it, so checkouts share them and an edit makes a new one.

cache=${FITD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/fitd}

# once DIRECTORY COMMAND...: runs COMMAND to fill DIRECTORY, unless an earlier run finished that.
once() {
    local directory=$1
    shift
    [[ -e $directory/.ready ]] && return
    mkdir -p "$cache"
    (
        flock 9
        [[ -e $directory/.ready ]] && exit
        rm -rf "$directory"
        "$@" >&2
        touch "$directory/.ready"
    ) 9>"$directory.lock"
}

digest() { cat "$@" | sha256sum | cut -c1-12; }

install_conda() {
    echo "Installing the toolchain and libraries in $1"
    if command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$1" --file environment.yml
    fi
}

install_venv() {
    echo "Installing $2 in $1"
    "$toolchain/bin/python" -m venv "$1"
    "$1/bin/pip" install --quiet --requirement "$2"
}

# Puts the compiler, libraries and linters of environment.yml on PATH, and sets $toolchain.
use_toolchain() {
    toolchain=$cache/toolchain-$(digest environment.yml)
    once "$toolchain" install_conda "$toolchain"
    export PATH=$toolchain/bin:$PATH
}

# use_python REQUIREMENTS: puts a Python with those packages on PATH.
use_python() {
    local venv
    venv=$cache/python-$(digest environment.yml "$1")
    once "$venv" install_venv "$venv" "$1"
    export PATH=$venv/bin:$PATH
}
