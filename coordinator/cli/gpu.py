"""The command that checks a GPU."""

import click

from coordinator.cli.options import model_option
from coordinator.terminal import print_table
from edge_sdk.common.cli.shell import json_option, say_json
from protocol.errors import Unmet


@click.command("check-gpu")
@model_option
@json_option
def check_gpu(model: str, as_json: bool) -> None:
    """Check CUDA against the CPU on each batched stage of arfu, and time both."""
    from coordinator.models.neural.network import compute_device
    from coordinator.unlearning.arfu.gpu_check import compare

    stages = compare(model, compute_device("cuda"))
    if as_json:
        say_json(stages)
    else:
        print_table(
            ("Stage", "CPU, s", "CUDA, s", "Relative error"),
            (
                (s.stage, f"{s.cpu_seconds:.3f}", f"{s.device_seconds:.3f}", f"{s.error:.1e}")
                for s in stages
            ),
        )
    if wrong := [stage.stage for stage in stages if not stage.agrees]:
        raise Unmet(f"CUDA and the CPU disagree on {', '.join(wrong)}; use --compute cpu")
