ARG BASE_IMAGE=python:3.15-slim

FROM ${BASE_IMAGE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/optstep
ENV PATH=/opt/optstep/bin:$PATH
WORKDIR /source

# Dependencies are installed first, so that a source change reuses their cached layer.
COPY pyproject.toml .
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
      > requirements.txt \
 && pip install --quiet --requirement requirements.txt

COPY README.md .
COPY client client
COPY server server
RUN pip install --quiet --no-deps . && pip uninstall --quiet --yes pip setuptools

# Compile kernels per instruction set level, not for the build host's CPU. The server selects its level at start.
RUN if [ "$(uname -m)" = x86_64 ]; then levels="x86-64 x86-64-v3"; else levels=generic; fi \
 && for level in $levels; do \
      NUMBA_CACHE_DIR=/opt/optstep/kernels NUMBA_CPU_NAME=$level NUMBA_CPU_FEATURES= \
        python -c 'import optstep_server.server' || exit 1; \
    done

FROM ${BASE_IMAGE}
LABEL org.opencontainers.image.title="optstep" \
      org.opencontainers.image.description="A gRPC service that applies optimizer steps, and a parameter server"
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin optstep \
 && install --directory --owner optstep --group optstep /data
COPY --from=build /opt/optstep /opt/optstep
ENV PATH=/opt/optstep/bin:$PATH \
    NUMBA_CACHE_DIR=/opt/optstep/kernels \
    NUMBA_CPU_NAME=generic \
    OPTSTEP_LISTEN=0.0.0.0:50051 \
    OPTSTEP_HEALTH_LISTEN=unix:/dev/shm/optstep-health \
    OPTSTEP_DATA_DIR=/data
# A numeric UID, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
VOLUME /data
# gRPC, and the port that the docs give to --data-port.
EXPOSE 50051 50053
HEALTHCHECK --interval=10s --timeout=10s --start-period=60s CMD ["optstep", "health"]
ENTRYPOINT ["optstep"]
CMD ["serve"]
