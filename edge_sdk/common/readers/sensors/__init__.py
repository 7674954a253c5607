"""Zeek's and Suricata's logs, and packet captures, as connections."""
