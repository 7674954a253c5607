#!/usr/bin/env bash
# Installs the agent as a service on 64-bit Raspberry Pi OS: sudo deploy/install-pi.sh
set -euo pipefail
# shellcheck source=deploy/install-common.sh
source "$(dirname "$0")/install-common.sh"

check_machine
install_package --upgrade-deps
install_service
