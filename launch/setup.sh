# Sourced by the other scripts: makes an environment in the checkout, builds fp8comm into it, and
# puts it first on PATH. It compiles only what has changed.
#
#   PYTHON=python3.12      the interpreter; if it has torch 2.11 or later, that torch is used
#   FP8COMM_TORCH=2.11.0   this torch instead, in an environment of its own
#   FP8COMM_EXTRAS=test    extras to install
#   FP8COMM_BUILD_FOR=run  only this machine's GPUs; builder/__main__.py has the other choices
#   FP8COMM_SETUP=0        skip all this, and use the python on PATH as it is

FP8COMM_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

fp8comm_make_environment() {
    local venv=$1 python=${PYTHON:-python3} borrowed=
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "fp8comm needs Python 3.10 or later; set PYTHON to one" >&2
        return 1
    fi
    "$python" -m venv "$venv"
    if [[ -z ${FP8COMM_TORCH:-} ]]; then
        borrowed=$("$python" -I -c '
import importlib.metadata
for torch in importlib.metadata.distributions(name="torch"):
    if tuple(map(int, torch.version.split(".")[:2])) >= (2, 11):
        print(torch.locate_file(""))
    break')
    fi
    if [[ -n $borrowed ]]; then
        echo "Using the torch in $borrowed"
        local packages
        packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
        printf '%s\n' "$borrowed" >"$packages/borrowed_torch.pth"
        # The borrowed torchrun would start the other environment's python.
        printf '%s\n' '#!/bin/sh' 'exec "$(dirname "$0")/python" -m torch.distributed.run "$@"' \
            >"$venv/bin/torchrun"
        chmod +x "$venv/bin/torchrun"
    else
        echo "Installing torch ${FP8COMM_TORCH:-2.13.0}"
        # Python compiles what it imports, which is a small part of these packages.
        "$venv/bin/python" -m pip install -q --no-compile "torch==${FP8COMM_TORCH:-2.13.0}"
    fi
}

# Installs the checkout and the extras that are still missing, and compiles nothing.
fp8comm_install() {
    local venv=$1 extras=${FP8COMM_EXTRAS:-} state extra is_complete=1
    state=$(cat pyproject.toml fp8comm/_version.py | cksum)
    for extra in "" ${extras//,/ }; do
        grep -qsxF "$state" "$venv/.installed-$extra" || is_complete=0
    done
    ((!is_complete)) || return 0
    echo "Installing fp8comm's dependencies${extras:+, and those for $extras}"
    python -m pip install -q 'setuptools>=70.1' 'pybind11>=2.12' || return
    _FP8COMM_SKIP_BUILD=1 python -m pip install -q --no-compile --no-build-isolation \
        -e ".${extras:+[$extras]}" || return
    for extra in "" ${extras//,/ }; do
        echo "$state" >"$venv/.installed-$extra"
    done
}

fp8comm_set_up() {
    local venv=$FP8COMM_ROOT/.venv${FP8COMM_TORCH:+-$FP8COMM_TORCH}
    export PIP_DISABLE_PIP_VERSION_CHECK=1
    unset PYTHONDONTWRITEBYTECODE # Every process would compile torch's files again.
    if [[ ! -e $venv/.made ]]; then
        fp8comm_make_environment "$venv"
        touch "$venv/.made"
    fi
    export PATH=$venv/bin:$PATH
    (
        cd "$FP8COMM_ROOT" && fp8comm_install "$venv" &&
            python -m builder "${FP8COMM_BUILD_FOR:-install}"
    )
}

if [[ ${FP8COMM_SETUP:-1} != 0 ]]; then
    fp8comm_set_up
fi
