"""The `rescind-edge` command."""

import gc

from edge_sdk.cli import detection, device, withdrawal
from edge_sdk.common.cli.options import DEVICE_VARIABLE
from edge_sdk.common.cli.program import group, program, run
from edge_sdk.common.cli.verify import verify_command

rescind_edge = program(
    "Take part in a Rescind fleet from this gateway.",
    {
        "Take part": {"join": device.join, "add": device.add, "run": device.run},
        "Detect attacks": {
            "detect": detection.detect,
            "label": detection.label,
            "silence": group(
                "Keep known traffic quiet on this device.",
                {
                    "add": detection.add_silence,
                    "list": detection.list_silences,
                    "remove": detection.remove_silence,
                },
            ),
        },
        "Be forgotten": {
            "withdraw": withdrawal.withdraw,
            "purge": withdrawal.purge,
            "verify": verify_command(DEVICE_VARIABLE),
        },
        "Look after this device": {
            "status": device.status,
            "limits": device.limits,
            "doctor": device.doctor,
        },
    },
)


def main() -> None:
    gc.freeze()  # what was imported stays, so no collection need walk it, not even at exit
    run(rescind_edge)
