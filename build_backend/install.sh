#!/usr/bin/env bash
# The editable install of ./run, with the given extras and CMake build type.
#
# pip would fetch the build's tools into a new folder each time, which outdates every object. Here
# they stay in build/, so a build repeats only what a change reaches.
set -euo pipefail
cd "$(dirname "$0")/.."
extras=$1 build_type=$2
tools=$PWD/build/tools

if uv --version &>/dev/null; then
  pip_in() { uv pip "$2" --quiet --python "$1/bin/python" "${@:3}"; }
else
  pip_in() { PIP_YES=1 .venv/bin/pip --python "$1/bin/python" "$2" --quiet "${@:3}"; }
fi

ask_backend() {
  PATH=$tools/bin:$PATH PYTHONPATH=build_backend "$tools/bin/python" -c "import choose_build; $1"
}

if [[ ! -x .venv/bin/pip ]]; then
  "${PYTHON:-python3}" -m venv .venv
  rm -rf "$tools" build/extension  # They may be another Python's.
fi
[[ -x $tools/bin/python ]] || .venv/bin/python -m venv --without-pip "$tools"
pip_in "$tools" install "scikit-build-core>=0.11"
ask_backend 'print(*choose_build.get_requires_for_build_editable(), sep="\n")' >"$tools/wanted.txt"
if grep -q . "$tools/wanted.txt"; then pip_in "$tools" install --requirement "$tools/wanted.txt"; fi

rm -rf build/wheel
settings="{'build-dir': 'build/extension/$build_type', 'cmake.build-type': '$build_type'}"
if ! ask_backend "choose_build.build_editable('build/wheel', $settings)" &>build/install.log; then
  cat build/install.log
  exit 1
fi

if [[ -x .venv/bin/jax-rwkv ]]; then pip_in .venv uninstall jax-rwkv; fi
pip_in .venv install "$(echo "$PWD"/build/wheel/*.whl)[$extras]"
