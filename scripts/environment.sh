# Sourced by the other scripts: `use_environment EXTRAS` installs this checkout into a venv, and enters both.
# PYTHON chooses the interpreter, and TLJAX_VENV the folder.

use_environment() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    local venv=${TLJAX_VENV:-.venv} python=${PYTHON:-python3}
    if [ ! -x "$venv/bin/pip" ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "tljax needs Python 3.11 or newer: set PYTHON to one" >&2
            exit 1
        fi
        "$python" -m venv "$venv"
    fi
    PATH="$(cd "$venv" && pwd)/bin:$PATH"

    # The install is editable, so only a change to the kernel or the requirements calls for another.
    local sources
    sources=$(cat pyproject.toml setup.py tljax/native/src/* | cksum)
    if [ "$(cat "$venv/tljax-sources" 2>/dev/null)" != "$sources" ] || ! has_kernel; then
        rm -f "$venv"/tljax-extras-*
        echo "installing tljax into $venv and compiling its kernel: a few minutes, once" >&2
        quietly pip install --verbose --log "$venv/install.log" --editable ".[$1]"
        has_kernel || echo "the kernel did not compile, so tljax will be slow: see $venv/install.log" >&2
        echo "$sources" >"$venv/tljax-sources"
    elif [ ! -e "$venv/tljax-extras-$1" ]; then
        echo "installing the packages for $1" >&2
        quietly pip install "tljax[$1]"
    fi
    touch "$venv/tljax-extras-$1"
}

has_kernel() {
    compgen -G 'tljax/native/_portable*' >/dev/null || ! command -v "${CXX:-c++}" >/dev/null
}

# Shows a command's output only if it fails.
quietly() {
    local log
    if ! log=$("$@" 2>&1); then
        if grep -qE 'NewConnectionError|ProxyError|name resolution|Network is unreachable' <<<"$log"; then
            echo "cannot reach the package index: the first run needs a network" >&2
        else
            echo "$log" >&2
        fi
        exit 1
    fi
}
