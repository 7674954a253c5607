"""Public data sets, recognised by their columns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    name: str
    marks: frozenset[str]  # folded column names that identify it
    label: str
    benign: tuple[str, ...]
    rare: tuple[str, ...]
    leaking: tuple[str, ...]


PRESETS = (
    Preset(
        "UNSW-NB15",
        frozenset({"sttl", "ct_srv_src", "attack_cat"}),
        label="attack_cat",
        benign=("Normal",),
        rare=("Worms", "Shellcode"),
        leaking=("label",),
    ),
    Preset(
        "RT-IoT2022",
        frozenset({"fwd_pkts_tot", "flow_iat.min", "attack_type"}),
        label="Attack_type",
        benign=("Thing_Speak", "MQTT_Publish", "Wipro_bulb"),
        rare=("Metasploit_Brute_Force_SSH", "NMAP_FIN_SCAN"),
        leaking=("id.resp_p",),
    ),
)


def recognise(columns: list[str]) -> Preset | None:
    return next((preset for preset in PRESETS if preset.marks.issubset(columns)), None)
