"""`rescind`, by task. Each function builds a command of `operations/`, and prints its answer."""

from coordinator.cli import incidents, looking, removal, settings, setup, training, upkeep
from edge_sdk.common.cli.program import program

rescind = program(
    "Train an intrusion detector across a fleet, and take data back out of it.",
    {
        "Set up a fleet": setup.COMMANDS,
        "Manage the gateways": settings.COMMANDS,
        "Train the detector": training.COMMANDS,
        "Look into an incident": incidents.COMMANDS,
        "Remove data, and prove it": removal.COMMANDS,
        "Look at the fleet": looking.COMMANDS,
        "Keep it running": upkeep.COMMANDS,
    },
)
