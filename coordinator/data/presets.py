"""Public data sets, recognised by their columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from edge_sdk.common.readers.tables.table import fold


@dataclass(frozen=True)
class Preset:
    name: str = ""
    marks: tuple[str, ...] = ()  # folded column names that identify it
    labels: tuple[str, ...] = ()  # the first of these columns that a file has is its label
    benign: tuple[str, ...] = ()
    rare: tuple[str, ...] = ()
    leaking: tuple[str, ...] = ()
    identifying: tuple[str, ...] = ()  # folded names that do not show it
    renamed: Mapping[str, str] = field(default_factory=dict)
    columns: tuple[str, ...] = ()  # if it is published without a header


UNSW_RAW = Preset(
    "UNSW-NB15 (raw)",
    ("sttl", "smeansz", "attack_cat"),
    labels=("attack_cat",),
    benign=("Normal",),
    rare=("Worms", "Shellcode"),
    leaking=("dsport",),
    renamed={"": "Normal", "backdoors": "Backdoor"},
    columns=(
        "srcip", "sport", "dstip", "dsport", "proto", "state", "dur", "sbytes", "dbytes", "sttl",
        "dttl", "sloss", "dloss", "service", "Sload", "Dload", "Spkts", "Dpkts", "swin", "dwin",
        "stcpb", "dtcpb", "smeansz", "dmeansz", "trans_depth", "res_bdy_len", "Sjit", "Djit",
        "Stime", "Ltime", "Sintpkt", "Dintpkt", "tcprtt", "synack", "ackdat", "is_sm_ips_ports",
        "ct_state_ttl", "ct_flw_http_mthd", "is_ftp_login", "ct_ftp_cmd", "ct_srv_src",
        "ct_srv_dst", "ct_dst_ltm", "ct_src_ ltm", "ct_src_dport_ltm", "ct_dst_sport_ltm",
        "ct_dst_src_ltm", "attack_cat", "Label",
    ),
)  # fmt: skip
IOT_23 = Preset("IoT-23", benign=("Benign",), rare=("FileDownload", "C&C-Torii", "C&C-Mirai"))
_CICIOT_RARE = (
    "Backdoor_Malware", "BrowserHijacking", "CommandInjection", "SqlInjection", "Uploading_Attack",
    "XSS", "DictionaryBruteForce",
)  # fmt: skip

_PRESETS = (
    UNSW_RAW,
    Preset(
        "UNSW-NB15",
        ("sttl", "ct_srv_src", "attack_cat"),
        labels=("attack_cat",),
        benign=("Normal",),
        rare=("Worms", "Shellcode"),
    ),
    Preset(
        "RT-IoT2022",
        ("fwd_pkts_tot", "flow_iat.min", "attack_type"),
        labels=("Attack_type",),
        benign=("Thing_Speak", "MQTT_Publish", "Wipro_bulb"),
        rare=("Metasploit_Brute_Force_SSH", "NMAP_FIN_SCAN"),
        leaking=("id.resp_p",),
    ),
    Preset(
        "CICIoT2023 (46 features)",
        ("magnitue", "tot sum"),
        benign=("Benign",),
        rare=_CICIOT_RARE,
        leaking=("IAT",),
        renamed={"benigntraffic": "Benign"},
    ),
    Preset(
        "CICIoT2023",
        ("time_to_live", "igmp", "tot sum"),
        benign=("Benign",),
        rare=_CICIOT_RARE,
        renamed={"benigntraffic": "Benign"},
    ),
    Preset(
        "IoTID20",
        ("totlen_fwd_pkts", "flow_byts/s", "init_bwd_win_byts"),
        labels=("Cat", "Label"),
        benign=("Normal",),
        rare=("MITM ARP Spoofing",),
        leaking=("Sub_Cat", "Dst_Port"),
        renamed={"0": "Normal", "1": "Anomaly"},
    ),
    Preset(
        "CICFlowMeter",
        ("flow bytes/s", "flow iat mean", "fwd header length"),
        benign=("BENIGN",),
        rare=("Heartbleed", "Infiltration"),
        leaking=("Destination Port", "Dst Port"),
    ),
    Preset(
        "nfdump",
        ("td", "sa", "da", "ipkt", "ibyt"),
        identifying=(
            "te",
            "tr",
            "sa",
            "da",
            "in",
            "out",
            "sas",
            "das",
            "svln",
            "dvln",
            "eng",
            "exid",
        ),
    ),
    Preset(
        "NFStream",
        ("expiration_id", "bidirectional_packets", "src2dst_bytes"),
        identifying=("vlan_id", "requested_server_name"),
    ),
)


def recognise(header: Sequence[str]) -> Preset:
    columns = set(map(fold, header))
    return next((preset for preset in _PRESETS if columns.issuperset(preset.marks)), Preset())
