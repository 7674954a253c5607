#!/usr/bin/env bash
# Installs the agent as a service on JetPack 6 or later, with NVIDIA's onnxruntime-gpu: the one
# that the system has, or a wheel of it. With --follow, it reports findings in a sensor's log.
# sudo deploy/install-jetson.sh [--follow LOG] [WHEEL]
set -euo pipefail
# shellcheck source=deploy/install-common.sh
source "$(dirname "$0")/install-common.sh"

log=
if [[ ${1:-} == --follow ]]; then
    log=${2:?usage: install-jetson.sh [--follow LOG] [WHEEL]}
    shift 2
fi
wheel=${1:-}

# onnxruntime lists the providers that it was built with, not those that load, and with the wrong
# NumPy it fails only at its first array. So the sample model that comes with it is run.
has_cuda() {
    ORT_DISABLE_TELEMETRY=1 "$1" -c 'import numpy, onnxruntime as runtime, sys
from onnxruntime.datasets import get_example
cuda = "CUDAExecutionProvider"
session = runtime.InferenceSession(get_example("mul_1.onnx"), providers=[cuda])
session.run(None, {"X": numpy.ones((3, 2), "float32")})
sys.exit(cuda not in session.get_providers())' 2>/dev/null
}

check_machine
[[ -f /etc/nv_tegra_release ]] || fail "this is not a Jetson; use install-pi.sh"
if [[ -n $wheel ]]; then
    [[ -f $wheel ]] || fail "there is no file $wheel"
else
    has_cuda python3 || fail "the system has no onnxruntime-gpu; give NVIDIA's wheel of it"
fi

[[ -z $log ]] || follow "$log"
install_package --upgrade-deps --system-site-packages
# Rescind depends on the CPU build, which has the same import name and would hide the other.
"$VENV/bin/pip" uninstall --quiet --yes onnxruntime
[[ -z $wheel ]] || "$VENV/bin/pip" install --quiet --force-reinstall --no-deps "$wheel"
# NVIDIA's wheels for JetPack 6 are built for NumPy 1.
has_cuda "$VENV/bin/python" || "$VENV/bin/pip" install --quiet 'numpy>=1.26,<2'
has_cuda "$VENV/bin/python" ||
    fail "this onnxruntime-gpu does not load; give a wheel of 1.20 or later, built for this JetPack"

install -D -m 0644 "$DEPLOY/systemd/gpu.conf" "$UNIT.d/gpu.conf"
install_service
# For the commands that are run by hand, such as `detect`.
usermod --append --groups video,render "$ACCOUNT"
