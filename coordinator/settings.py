"""What may differ from one `serve` to the next."""

from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.workbench import Unlearn


@dataclass(frozen=True)
class Settings:
    compute: str
    withdrawal_method: str
    arfu_profile: str
    feddam_profile: str
    feddam_aggregation: str
    metrics_port: int | None
    methods: Mapping[str, Unlearn]
