#!/usr/bin/env bash
# Installs the build of torch that suits this machine: deploy/install-torch.sh PYTHON [auto|cpu|cuda]
# Left to itself, pip takes the CUDA build, GPU or not.
set -euo pipefail
python=${1:?give the Python to install for, such as .venv/bin/python}
wanted=${2:-auto}
version=$(sed -n 's/^torch==//p' "$(dirname "$0")/../constraints.txt")
SIZE="about 2.7 GB"

say() { echo "torch: $*" >&2; }
pip() { "$python" -m pip "$@"; }

# PyTorch keeps its CPU build in an index of its own, which uv knows. A mirror may have it too.
install_cpu_build() {
    pip install --quiet --no-deps "torch==$version+cpu" 2>/dev/null && return
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    pip install --quiet --target "$scratch" 'uv>=0.7' &&
        UV_HTTP_RETRIES=0 "$scratch/bin/uv" pip install --quiet --no-cache --no-deps \
            --python "$python" --torch-backend cpu "torch==$version+cpu"
}

install_cuda_build() {
    pip install "torch===$version" # with ==, the CPU build would do
}

case $wanted in
auto | cpu | cuda) ;;
*) say "choose auto, cpu or cuda, not '$wanted'" && exit 2 ;;
esac

installed=$(pip list --format freeze | sed -n 's/^torch==//p')
if [[ $wanted == auto && ${installed%+*} == "$version" ]]; then
    exit
elif [[ $wanted == cuda ]] || { [[ $wanted == auto ]] && nvidia-smi -L &>/dev/null; }; then
    say "taking the CUDA build, $SIZE; choose cpu for one of about 200 MB"
    install_cuda_build
elif say "taking the CPU build" && install_cpu_build; then
    exit
elif [[ $wanted == cpu ]]; then
    say "the CPU build is out of reach; put its wheel in a folder that PIP_FIND_LINKS names"
    exit 1
else
    say "the CPU build is out of reach, so taking the CUDA build, $SIZE; it needs no GPU"
    install_cuda_build
fi
