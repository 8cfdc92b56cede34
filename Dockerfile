# docker build -t handhold .                            the CPU image
# docker build -t handhold:gpu --build-arg FLAVOR=gpu .  CUDA and cuDNN come as wheels, so the base is the same
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG FLAVOR=cpu
ENV PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src
COPY . .
# The cache spares a rebuild its downloads.
RUN --mount=type=cache,target=/root/.cache/pip python3 -m venv /opt/handhold \
    && /opt/handhold/bin/pip install --only-binary :all: --constraint requirements.lock ".[${FLAVOR}]"

FROM ${BASE}
COPY --from=build /opt/handhold /opt/handhold
# Every address inside the container; the published port decides who can reach it.
ENV PATH=/opt/handhold/bin:/usr/local/bin:/usr/bin:/bin HANDHOLD_HOST=0.0.0.0 HANDHOLD_PORT=8000 HOME=/tmp
ENV HANDHOLD_CACHE=/cache
RUN install --directory --owner 10001 /cache
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', os.environ['HANDHOLD_PORT']); c.request('GET', '/ready'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["handhold"]
CMD ["serve"]
