# shellcheck shell=bash
# What the installers for Raspberry Pi OS and JetPack share. Running one again upgrades.

DEPLOY=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
VENV=/opt/rescind
ACCOUNT=rescind-edge
FOLDER=/var/lib/rescind-edge
UNIT=/etc/systemd/system/rescind-edge.service
FOLLOW=/etc/rescind/follow

fail() {
    echo "error: $*" >&2
    exit 1
}

check_machine() {
    ((EUID == 0)) || fail "this installs a service; run it with sudo"
    # Not `uname`: a 32-bit Raspberry Pi OS runs on a 64-bit kernel.
    [[ $(dpkg --print-architecture) == arm64 ]] ||
        fail "onnxruntime needs a 64-bit Arm system; install the 64-bit image"
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
        fail "Rescind needs Python 3.10 or later; upgrade the system"
}

# Its arguments go to `python3 -m venv`.
install_package() {
    umask 022
    if ! python3 -c 'import ensurepip' 2>/dev/null; then
        apt-get update -qq
        apt-get install -qq -y python3-venv
    fi
    python3 -m venv "$@" "$VENV"
    "$VENV/bin/pip" install --quiet --constraint "$DEPLOY/../constraints.txt" "$DEPLOY/.."
}

# Before install_service. The choice outlasts an upgrade.
follow() {
    [[ $1 == /* && $1 != *[$'\n'\'\\]* ]] || fail "give the log's whole path, without quotes in it"
    local format
    format=$(grep -s '^FORMAT=' "$FOLLOW" || echo FORMAT=json)
    install -d "$(dirname "$FOLLOW")"
    printf "LOG='%s'\n%s\n" "$1" "$format" >"$FOLLOW"
}

install_service() {
    id "$ACCOUNT" &>/dev/null ||
        useradd --system --home-dir "$FOLDER" --shell /usr/sbin/nologin "$ACCOUNT"
    install -d -m 0700 -o "$ACCOUNT" -g "$ACCOUNT" "$FOLDER"
    install -m 0755 "$DEPLOY/rescind-edge" /usr/local/bin/rescind-edge
    install -m 0644 "$DEPLOY/systemd/rescind-edge.service" "$UNIT"
    if [[ -f $FOLLOW ]]; then
        install -D -m 0644 "$DEPLOY/systemd/follow.conf" "$UNIT.d/follow.conf"
        install -D -m 0644 "$DEPLOY/findings.logrotate" /etc/logrotate.d/rescind-edge
    fi
    systemctl daemon-reload
    systemctl enable --quiet rescind-edge
    systemctl try-restart rescind-edge
    echo "Next: sudo rescind-edge join NAME.ticket && sudo systemctl start rescind-edge"
    [[ ! -f $FOLLOW ]] || echo "Findings will be in /var/log/rescind/findings.json"
}
