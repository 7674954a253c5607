"""Everything that an operator can ask of a fleet, as commands.

A command is a Struct of arguments with one function, `run`. The shell, Python, the HTTP API and
the console all build the same Structs and hand them to the `Executor`, and `--url` sends them to
a server's. The routes and their OpenAPI description are made from `Command.by_name`.
"""

from coordinator.operations import incidents, looking, removal, settings, setup, training, upkeep

__all__ = ["incidents", "looking", "removal", "settings", "setup", "training", "upkeep"]
