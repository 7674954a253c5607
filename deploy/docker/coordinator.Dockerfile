FROM python:3.11-slim-bookworm
# `server` runs forests. Networks need `coordinator`, which adds torch.
ARG EXTRA=server
# Its build: auto, cpu or cuda. No GPU shows while an image is built.
ARG TORCH=auto
COPY . /source
RUN if [ "$EXTRA" != server ]; then \
        PIP_NO_CACHE_DIR=1 /source/deploy/install-torch.sh /usr/local/bin/python "$TORCH"; \
    fi \
    && pip install --no-cache-dir --constraint /source/constraints.txt "/source[$EXTRA]" \
    && useradd --uid 1000 rescind \
    && install -d -m 0700 -o rescind /var/lib/rescind
USER rescind
ENV RESCIND_DIR=/var/lib/rescind/fleet
WORKDIR /exchange
HEALTHCHECK --start-period=60s CMD ["python", "-c", \
    "import urllib.request as web; web.urlopen('http://127.0.0.1:9464/health')"]
ENTRYPOINT ["rescind"]
CMD ["serve", "--metrics-port", "9464", "--log-format", "json"]
