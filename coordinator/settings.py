"""What may differ from one `serve` to the next."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    compute: str
    withdrawal_method: str
    arfu_profile: str
    feddam_profile: str
    feddam_aggregation: str
    metrics_port: int | None
