# Sourced by the other scripts: `use_environment EXTRAS` installs this checkout into a venv, and enters both.
# PYTHON chooses the interpreter, and TLJAX_VENV the folder.

# Python compiles the modules that it imports, once, which is far less than all that pip installs.
unset PYTHONDONTWRITEBYTECODE
export PIP_COMPILE=false

use_environment() {
    cd "$(dirname "${BASH_SOURCE[0]}")/.."
    local python=${PYTHON:-python3}
    venv=${TLJAX_VENV:-.venv}
    if [ ! -x "$venv/bin/pip" ]; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "tljax needs Python 3.11 or newer: set PYTHON to one" >&2
            exit 1
        fi
        "$python" -m venv "$venv"
    fi
    venv=$(cd "$venv" && pwd)
    PATH=$venv/bin:$PATH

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

# Enters a second venv, on a Python new enough for the newest jax.
use_newest_jax() {
    use_environment test
    local python
    python=$(newer_python)
    # With no compiler, the libraries built above stay. They must load in the newest jaxlib as a wheel's would.
    PYTHON=$python TLJAX_VENV=$venv-newest CC=false CXX=false use_environment test
    quietly pip install --upgrade jax jaxlib
}

newer_python() {
    local candidate installed=("${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python)
    for candidate in python3.13 python3.12 "${installed[@]}" "$venv/python/bin/python"; do
        if "$candidate" -c '' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    from_conda_forge "$venv/python" python=3.13
    echo "$venv/python/bin/python"
}

from_conda_forge() {
    quietly micromamba create --yes --prefix "$1" --channel conda-forge "$2"
}

in_parallel() {
    # The workers fill the cores, so BLAS's own waiting threads would only take time from them.
    OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 python -m pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
}

# The arrays are tiny, so compiling is most of the time. The reference tests run the optimised code.
compile_quickly() {
    export XLA_FLAGS="--xla_backend_optimization_level=0 ${XLA_FLAGS:-}"
    # The older code generator is faster, in the releases of XLA that still have it.
    local older="--xla_cpu_use_fusion_emitters=false $XLA_FLAGS"
    if (XLA_FLAGS=$older python -c 'import jax; jax.devices()' || exit) 2>/dev/null; then
        XLA_FLAGS=$older
    fi
}

# `compile_kernel SET COMPILER [FLAG ...]` compiles the library as setup.py does for an instruction set.
# The flags that are given come last, and so prevail.
compile_kernel() {
    local flags
    mapfile -t flags < <(python -c 'import setup, sys; print(*setup.compile_flags(sys.argv[1]), sep="\n")' "$1")
    [ ${#flags[@]} -gt 0 ] && "$2" "${flags[@]}" -fPIC -shared tljax/native/src/handlers.cc "${@:3}"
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
