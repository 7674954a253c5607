#!/usr/bin/env bash
# Runs the device install on an emulated Cortex-A72, against a coordinator and a Mosquitto on this
# machine. It needs Debian, qemu-user-static, mosquitto and `rescind`: deploy/check-aarch64.sh FLOWS
set -euo pipefail
flows=$(realpath "${1:?give a file of labelled flows}")
source=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d)
started=()
trap '((${#started[@]} == 0)) || kill "${started[@]}"; wait; rm -rf "$work"' EXIT
cd "$work"

# Debian's Python for Arm, unpacked without touching this system's packages.
mkdir -p apt/lists/partial apt/archives/partial root/proc
touch apt/status
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User=root
    -o Dir::State="$work/apt" -o Dir::State::status="$work/apt/status" -o Dir::Cache="$work/apt"
    -o Debug::NoLocking=1)
"${apt[@]}" update
"${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6
for package in apt/archives/*.deb; do dpkg-deb --extract "$package" root; done
# onnxruntime crashes on this machine's own description.
printf '%s\n' 'processor	: 0' 'Features	: fp asimd' 'CPU implementer	: 0x41' \
    'CPU architecture: 8' 'CPU variant	: 0x0' 'CPU part	: 0xd08' 'CPU revision	: 3' '' >root/proc/cpuinfo
arm() { qemu-aarch64-static -cpu cortex-a72 -L root -E PYTHONPATH=site root/usr/bin/python3 "$@"; }
version=$(arm -c 'import platform; print(platform.python_version())')

pip wheel --quiet --no-deps "$source"
pip install --quiet --target site --constraint "$source/constraints.txt" --only-binary :all: \
    --python-version "$version" --platform=manylinux{_2_34,_2_28,2014}_aarch64 ./rescind-*.whl
edge() { arm -m edge_sdk "$@" --dir board; }

port=$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
rescind init fleet --data "$flows" --model edge --broker "mqtts://127.0.0.1:$port" >/dev/null
mosquitto -c fleet/broker/mosquitto.conf 2>/dev/null &
started+=($!)
sleep 1
rescind serve --dir fleet &
started+=($!)
rescind enroll board --dir fleet

arm -c 'import platform; print("The device is", platform.machine())'
edge join board.ticket
edge add "$flows"
qemu-aarch64-static -cpu cortex-a72 -L root -E PYTHONPATH=site root/usr/bin/python3 \
    -m edge_sdk run --dir board &
started+=($!)
for _ in {1..120}; do
    rescind devices --dir fleet --json | grep -q '"rows": [1-9]' && break
    sleep 1
done
rescind train --rounds 1 --dir fleet
echo "$(edge detect "$flows" | wc -l) alerts"
# A forest from the board's signed counts is solved here, and recomputed there.
rescind switch --model forest --hold --dir fleet
rescind promote --dir fleet
head -n 20 "$flows" >some.csv
edge withdraw --rows some.csv --yes
rescind export 1 --audit --dir fleet
edge verify request-1 --recompute --strict
rescind forget --device board --yes --dir fleet
edge verify fleet/receipts/request-2.json --model fleet/model.rescind
