FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends mosquitto \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 rescind \
    && install -d -m 0700 -o rescind /var/lib/rescind
USER rescind
EXPOSE 8883
CMD ["/usr/sbin/mosquitto", "-c", "/var/lib/rescind/fleet/broker/mosquitto.conf"]
