#!/usr/bin/env bash
# Installs Suricata 7 or later on Debian or Raspberry Pi OS, with any other packages that are named.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive

from=()
apt-get update -qq
# shellcheck source=/dev/null
if [[ $(source /etc/os-release && echo "$VERSION_CODENAME") == bookworm ]]; then
    # It has Suricata 6 itself. The backports come from whichever mirror the machine uses.
    from=(--target-release bookworm-backports)
    if ! apt-cache policy | grep bookworm-backports >/dev/null; then
        # shellcheck disable=SC2016
        mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Release: bookworm' 'Origin: Debian')
        echo "deb ${mirror%%$'\n'*} bookworm-backports main" >/etc/apt/sources.list.d/backports.list
        apt-get update -qq
    fi
fi
apt-get install -qq -y --no-install-recommends "${from[@]}" suricata "$@" >/dev/null
