#!/usr/bin/env bash
# Installs the agent as a service on 64-bit Raspberry Pi OS. It reports findings in a sensor's LOG,
# or in the flows that Suricata meters on an INTERFACE.
# sudo deploy/install-pi.sh [--follow LOG | --sensor INTERFACE]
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
    install -m 0644 "$DEPLOY/sensor/logrotate.conf" /etc/rescind/logrotate.conf
    install -m 0644 "$DEPLOY"/systemd/rescind-{sensor.service,rotate.*,purge.*} /etc/systemd/system/
    # Release 0.2.0 had these, and they would run beside the service and the timer.
    systemctl disable --quiet --now rescind-detect 2>/dev/null || true
    rm -f /etc/systemd/system/rescind-detect.service "/etc/logrotate.d/$SENSOR"
    systemctl daemon-reload
    systemctl enable --quiet "$SENSOR" rescind-rotate.timer rescind-purge.path
    systemctl restart "$SENSOR" rescind-rotate.timer rescind-purge.path
}

interface=
if (($#)); then
    [[ $# -eq 2 && $1 =~ ^--(follow|sensor)$ ]] ||
        fail "usage: install-pi.sh [--follow LOG | --sensor INTERFACE]"
fi
if [[ ${1:-} == --sensor ]]; then
    interface=$2
    [[ $interface =~ ^[[:alnum:]_.-]+$ && -f /sys/class/net/$interface/type ]] ||
        fail "there is no interface $interface; \`ip link\` lists them"
    framing=$(link_layer "$interface")
fi

check_machine
if [[ ${1:-} == --follow ]]; then
    follow "$2"
elif [[ -n $interface || (-f $SETTINGS && ! -f $FOLLOW) ]]; then
    follow "/var/log/$SENSOR/eve.json"
fi
install_package --upgrade-deps
if [[ -n $interface ]]; then
    install_suricata
    printf 'INTERFACE=%s\nRESCIND_LINK_LAYER=%s\n' "$interface" "$framing" >"$SETTINGS"
fi
install_service
# An upgrade needs no option to keep its sensor.
[[ ! -f $SETTINGS ]] || install_sensor
