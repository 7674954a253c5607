%YAML 1.1
---
# Suricata as a flow meter: it loads no rules, and logs nothing but flows.

af-packet:
  - interface: default
    threads: 1
    cluster-id: 61
    cluster-type: cluster_flow
    defrag: yes
    use-mmap: yes
    tpacket-v3: yes

outputs:
  - eve-log:
      enabled: yes
      filename: eve.json
      types:
        - flow

# The stock file's. With the built-in 32 MB, a scan ends other flows early.
flow:
  memcap: 128mb

# A flow needs only its service's name, so no parser reads strangers' payloads beyond that.
app-layer:
  protocols:
    dcerpc: {enabled: detection-only}
    dhcp: {enabled: detection-only}
    dns: {tcp: {enabled: detection-only}, udp: {enabled: detection-only}}
    ftp: {enabled: detection-only}
    http: {enabled: detection-only}
    imap: {enabled: detection-only}
    krb5: {enabled: detection-only}
    mqtt: {enabled: yes}  # Suricata 7 names it only with its parser
    ntp: {enabled: detection-only}
    quic: {enabled: detection-only}
    rdp: {enabled: detection-only}
    rfb: {enabled: detection-only}
    sip: {enabled: detection-only}
    smb: {enabled: detection-only}
    smtp: {enabled: detection-only}
    snmp: {enabled: detection-only}
    ssh: {enabled: detection-only}
    tls: {enabled: detection-only}
    # No feature tells these apart.
    bittorrent-dht: {enabled: no}
    dnp3: {enabled: no}
    enip: {enabled: no}
    http2: {enabled: no}
    ike: {enabled: no}
    modbus: {enabled: no}
    nfs: {enabled: no}
    pgsql: {enabled: no}
    telnet: {enabled: no}
    tftp: {enabled: no}

# A flow is logged once it has been quiet for so many seconds. These are Suricata's stock values;
# with others, this gateway would split connections where the rest of its fleet does not.
flow-timeouts:
  default: {new: 30, established: 300, closed: 0}
  tcp: {new: 60, established: 600, closed: 60}
  udp: {new: 30, established: 300}
  icmp: {new: 30, established: 300}

stream:
  # The gateway's own packets are seen before its card has computed their checksums.
  checksum-validation: no
  reassembly:
    depth: 64kb  # enough to name the service

stats:
  enabled: no
unix-command:
  enabled: no
