"""Ubuntu's AppArmor profile confines Mosquitto to its packaged paths, so ours must be added."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

FILE = "apparmor"
PROFILES = Path("/etc/apparmor.d")


def rules(folder: Path, pid_file: str) -> str:
    path = re.sub(r'[\\"*?\[\]{}^@,]', lambda special: f"\\x{ord(special[0]):02x}", str(folder))
    return f'"{path}/**" r,\n"{path}/{pid_file}" rw,\n'


def remedy(folder: Path) -> str | None:
    """The command that lets Mosquitto into `folder`, if a profile here keeps it out."""
    profile, local = PROFILES / "mosquitto", PROFILES / "local/mosquitto"
    if not profile.exists() or (PROFILES / "disable/mosquitto").exists():
        return None
    with suppress(OSError):
        if (folder / FILE).read_bytes() in local.read_bytes():
            return None
    ours = shlex.quote(str(folder / FILE))
    return f"sudo cat {ours} | sudo tee -a {local} && sudo apparmor_parser -r {profile}"
