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
