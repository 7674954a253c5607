"""Links that carry packets: MQTT, and one in memory."""
