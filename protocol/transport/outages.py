"""What keeps a member from its broker, in words, and what to do about it."""

import socket
import ssl

from paho.mqtt.client import WebsocketConnectionError

from protocol.transport.dialling import ProxyError
from protocol.transport.link import Outage, Stage

DROPS = Outage(
    "TCP",
    "it drops packets without acknowledging them",
    "ask its administrator for its limits, and state its rate in the address, as in ?rate=100",
)
SILENCE = Outage("TCP", "it has stopped acknowledging packets")

_DATE_ERRORS = (9, 10)  # OpenSSL's codes for "not yet valid" and "has expired"
_NAME_ERRORS = (62, 64)  # and for a certificate of another host name, or IP address
_REMEDIES: dict[Stage, str] = {
    "DNS": "check the name, and this machine's resolver",
    "TCP": "check that it runs there, and that no firewall is in the way",
    "TLS": "check that it has this fleet's certificates, and that this member is not revoked",
    "clock": "check this machine's clock, and the dates of that certificate",
    "login": "check the user name and password with its administrator",
    "ACL": "give its administrator the output of `rescind acl`",
}


def advice(outage: Outage) -> str:
    return f"{outage.detail}; {outage.remedy or _REMEDIES[outage.stage]}"


def explain(error: Exception) -> Outage:
    """Of a connection that could not be opened."""
    match error:
        case socket.gaierror() | UnicodeError():
            return Outage("DNS", f"its name is unknown ({error})")
        case ProxyError():
            return Outage("TCP", str(error), "check that proxy, or name the broker in no_proxy")
        case ssl.SSLCertVerificationError():
            return _distrust(error)
        case ssl.SSLError():
            return Outage("TLS", f"the handshake failed ({error.reason or error})")
        case WebsocketConnectionError():
            return Outage("TCP", "it refused the WebSocket", "check the address's path and query")
    return Outage("TCP", str(error))


def _distrust(error: ssl.SSLCertVerificationError) -> Outage:
    detail = f"its certificate is not trusted ({error.verify_message})"
    if error.verify_code in _DATE_ERRORS:
        return Outage("clock", detail)
    if error.verify_code in _NAME_ERRORS:
        return Outage("TLS", detail, "have it certified for the name in its address")
    remedy = "check that it shows its whole chain, from this fleet's authority or --broker-ca"
    return Outage("TLS", detail, remedy)
