"""A site's own certificate authority, made in the way that Mosquitto's manual shows."""

import shutil
import subprocess

from tests.support import require


def certify_localhost(folder):
    """Writes site-ca.pem, which states no key usage, and site.pem, which has only a common name."""
    require(shutil.which("openssl"), "openssl")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for arguments in (
        f"req -x509 {new_key} -extensions v3_ca -subj /CN=site -keyout ca.key -out site-ca.pem",
        f"req {new_key} -subj /CN=localhost -keyout site.key -out site.csr",
        "x509 -req -in site.csr -CA site-ca.pem -CAkey ca.key -CAcreateserial -out site.pem",
    ):
        subprocess.run(["openssl", *arguments.split()], cwd=folder, check=True, capture_output=True)
