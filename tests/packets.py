"""Made-up packets, in captures of each link layer."""

import ipaddress
import struct

FIN, SYN, RST, PUSH, ACK, URGENT = (1 << bit for bit in range(6))
CLIENT, SERVER = "192.0.2.1", "192.0.2.2"
START = 1_700_000_000
_QUERY = b"\x12\x34\x01\x00\x00\x01" + bytes(6) + b"\x07example\x03org\x00\x00\x01\x00\x01"
_MAC = b"\x02\x00\x00\x00\x00\x01"


def ip(source, destination, protocol, payload):
    """Without checksums, as a capture of a card that computes them has it."""
    ends = b"".join(ipaddress.ip_address(end).packed for end in (source, destination))
    if ":" in source:
        return struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + ends + payload
    return struct.pack("!BxH4xBB2x", 0x45, 20 + len(payload), 64, protocol) + ends + payload


def udp(source, destination, ports, data):
    return ip(source, destination, 17, struct.pack("!3H2x", *ports, 8 + len(data)) + data)


def tcp(port, *turns, ends=(CLIENT, SERVER)):
    """Each turn is who sends (0 or 1), its flags and its data."""
    sent, ports, packets = [1000, 5000], (40_000, port), []
    for who, flags, data in turns:
        numbers = sent[who], sent[1 - who] if flags & ACK else 0
        header = struct.pack("!2H2IBBH4x", ports[who], ports[1 - who], *numbers, 0x50, flags, 8192)
        packets.append(ip(ends[who], ends[1 - who], 6, header + data))
        sent[who] += len(data) + bool(flags & (SYN | FIN))
    return packets


def session(port, *said, ends=(CLIENT, SERVER)):
    opening = (0, SYN, b""), (1, SYN | ACK, b""), (0, ACK, b"")
    talk = [t for who, data in said for t in ((who, PUSH | ACK, data), (1 - who, ACK, b""))]
    closing = (0, FIN | ACK, b""), (1, FIN | ACK, b""), (0, ACK, b"")
    return tcp(port, *opening, *talk, *closing, ends=ends)


def web(port=80, size=100, ends=(CLIENT, SERVER)):
    answer = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size + b"x" * size
    return session(
        port, (0, b"GET / HTTP/1.1\r\nHost: example.org\r\n\r\n"), (1, answer), ends=ends
    )


def probe(port, flags=SYN):
    return tcp(port, (0, flags, b""), (1, RST | ACK, b""))


def mixture():
    """Nine connections."""
    return [
        *web(),
        *web(8080, ends=("2001:db8::1", "2001:db8::2")),
        *probe(1),
        *probe(2, FIN),
        *probe(3, FIN | PUSH | URGENT),
        *tcp(4, (0, RST, b"")),
        udp(CLIENT, SERVER, (40_000, 53), _QUERY),
        udp(CLIENT, "224.0.0.251", (5353, 5353), _QUERY),
        ip(CLIENT, SERVER, 1, b"\x08\x00" + bytes(6) + b"ping" * 8),
    ]


def _kind(packet):
    return b"\x08\x00" if packet[0] >> 4 == 4 else b"\x86\xdd"


def _over_ppp(packet):
    protocol = 0x21 if packet[0] >> 4 == 4 else 0x57
    return 2 * _MAC + struct.pack("!HH3H", 0x8864, 0x1100, 1, len(packet) + 2, protocol) + packet


# The link type, and what makes a frame of a packet.
FRAMINGS = {
    "ethernet": (1, lambda p: 2 * _MAC + _kind(p) + p),
    "vlan": (1, lambda p: 2 * _MAC + b"\x81\x00\x00\x07" + _kind(p) + p),
    "raw": (101, lambda p: p),
    "cooked": (113, lambda p: struct.pack("!3H8s", 0, 1, 6, _MAC) + _kind(p) + p),
    "cooked2": (276, lambda p: _kind(p) + struct.pack("!2xIHBB8s", 1, 1, 0, 6, _MAC) + p),
    "pppoe": (1, _over_ppp),
    "padded": (1, lambda p: 2 * _MAC + _kind(p) + p.ljust(46, b"\0")),
}


def pcap(packets, framing="ethernet", order="<", ticks=10**6, kept=2**16):
    """A packet every millisecond."""
    link, framed = FRAMINGS[framing]
    magic = 0xA1B2C3D4 if ticks == 10**6 else 0xA1B23C4D
    parts = [struct.pack(f"{order}IHH8xII", magic, 2, 4, kept, link)]
    for number, frame in enumerate(map(framed, packets)):
        time = START + number // 1000, number % 1000 * ticks // 1000
        parts += struct.pack(f"{order}4I", *time, len(frame[:kept]), len(frame)), frame[:kept]
    return b"".join(parts)


def pcapng(packets, *framings):
    """The packets take turns among an interface for each framing."""

    def block(kind, body):
        body += bytes(-len(body) % 4)
        return struct.pack("<II", kind, len(body) + 12) + body + struct.pack("<I", len(body) + 12)

    parts = [block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, 1, 0, -1))]
    parts += (block(1, struct.pack("<H2xI", FRAMINGS[each][0], 0)) for each in framings)
    for number, packet in enumerate(packets):
        frame = FRAMINGS[framings[interface := number % len(framings)]][1](packet)
        time = divmod(START * 10**6 + number * 1000, 2**32)
        parts.append(block(6, struct.pack("<5I", interface, *time, *[len(frame)] * 2) + frame))
    return b"".join(parts)
