"""The commands of `rescind` by task, each a thin layer over `Coordinator`."""

from coordinator.cli import (
    access,
    backups,
    handing_over,
    incidents,
    listings,
    removal,
    service,
    setup,
    training,
)
from coordinator.cli.options import FLEET_VARIABLE
from edge_sdk.common.cli.program import group, program
from edge_sdk.common.cli.verify import verify_command

rescind = program(
    "Train an intrusion detector across a fleet, and take data back out of it.",
    {
        "Set up a fleet": {
            "demo": setup.demo,
            "init": setup.init,
            "enroll": setup.enroll,
            "revoke": setup.revoke,
            "acl": setup.acl,
            "serve": service.serve,
            "token": group(
                "Let people and scripts use the console and the HTTP API.",
                {
                    "add": access.add_token,
                    "list": access.list_tokens,
                    "revoke": access.revoke_token,
                },
            ),
        },
        "Train the detector": {
            "train": training.train,
            "schedule": training.schedule,
            "evaluate": training.evaluate,
            "promote": training.promote,
            "discard": training.discard,
            "switch": training.switch,
            "rollback": training.rollback,
            "false-alarms": training.false_alarms,
            "data": group(
                "Change the coordinator's own rows. No device's removal covers them.",
                {"add": training.add_rows, "remove": removal.remove_rows},
            ),
            "classes": group(
                "List the classes, or add one.",
                {"list": listings.classes, "add": training.add_class},
            ),
        },
        "Look into an incident": {
            "blame": incidents.blame,
            "pause": incidents.pause,
            "resume": incidents.resume,
        },
        "Remove data, and prove it": {
            "forget": removal.forget,
            "requests": listings.requests,
            "retry": removal.retry,
            "close": removal.close,
            "export": removal.export,
            "verify": verify_command(FLEET_VARIABLE),
        },
        "Look at the fleet": {
            "status": listings.status,
            "devices": listings.devices,
            "models": listings.models,
            "alerts": listings.alerts,
            "report": listings.report,
            "changes": access.changes,
        },
        "Keep it running": {
            "doctor": service.doctor,
            "check-gpu": service.check_gpu,
            "backup": backups.backup,
            "restore": backups.restore,
            "move-broker": handing_over.move_broker,
            "rotate-key": handing_over.rotate_key,
        },
    },
)
