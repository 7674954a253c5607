#!/usr/bin/env bash
# Installs the agent as a service on 64-bit Raspberry Pi OS. With --sensor, Suricata meters that
# interface's flows and a service reports attacks. sudo deploy/install-pi.sh [--sensor INTERFACE]
set -euo pipefail
# shellcheck source=deploy/install-common.sh
source "$(dirname "$0")/install-common.sh"

SENSOR=rescind-sensor
SETTINGS=/etc/rescind/sensor

link_layer() {
    case $(cat "/sys/class/net/$1/type") in # ARPHRD_ in linux/if_arp.h
    1) echo ethernet ;;
    512 | 519 | 65534) echo raw ;;
    *) fail "$1 carries neither Ethernet nor plain IP; give another interface" ;;
    esac
}

install_suricata() {
    local had_suricata
    had_suricata=$(command -v suricata || true)
    "$DEPLOY/install-suricata.sh" logrotate
    [[ $(suricata -V) =~ version\ ([7-9]|[1-9][0-9])\. ]] ||
        fail "this system offers no Suricata 7; upgrade it"
    # The package starts one of its own, which nobody asked for.
    [[ -n $had_suricata ]] || systemctl disable --quiet --now suricata
}

install_sensor() {
    id "$SENSOR" &>/dev/null ||
        useradd --system --gid "$ACCOUNT" --home-dir /nonexistent --shell /usr/sbin/nologin "$SENSOR"
    install -d -m 0770 -o "$SENSOR" -g "$ACCOUNT" "/var/log/$SENSOR"
    install -D -m 0644 "$DEPLOY/sensor/suricata.yaml" /etc/rescind/suricata.yaml
    install -m 0644 "$DEPLOY/sensor/logrotate.conf" "/etc/logrotate.d/$SENSOR"
    install -m 0644 "$DEPLOY"/systemd/rescind-{sensor.service,detect.service,purge.service,purge.path} /etc/systemd/system/
    systemctl daemon-reload
    systemctl enable --quiet "$SENSOR" rescind-detect rescind-purge.path
    systemctl restart "$SENSOR" rescind-detect rescind-purge.path
    echo "Then, for the alerts: journalctl --follow --output cat --unit rescind-detect"
}

interface=
if (($#)); then
    [[ $# -eq 2 && $1 == --sensor ]] || fail "usage: install-pi.sh [--sensor INTERFACE]"
    interface=$2
    [[ $interface =~ ^[[:alnum:]_.-]+$ && -f /sys/class/net/$interface/type ]] ||
        fail "there is no interface $interface; \`ip link\` lists them"
    framing=$(link_layer "$interface")
fi

check_machine
install_package --upgrade-deps
install_service
if [[ -n $interface ]]; then
    install_suricata
    install -d "$(dirname "$SETTINGS")"
    printf 'INTERFACE=%s\nRESCIND_LINK_LAYER=%s\n' "$interface" "$framing" >"$SETTINGS"
fi
# An upgrade needs no option to keep its sensor.
[[ ! -f $SETTINGS ]] || install_sensor
