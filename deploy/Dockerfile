# One image for Ray's head and workers. Build it in the repository's root, and add your code to it:
#   docker build -f deploy/Dockerfile -t opledger .
# CUDA's libraries come with the wheels, and the driver with NVIDIA's container runtime.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY opledger opledger
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM ${BASE}
# g++ is for torch.compile, ssh and rsync for the cluster launcher, and wget for KubeRay's probes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=cluster,train,torch,cuda13
COPY constraints.txt /opt/opledger/
COPY --from=wheel /wheel /opt/opledger/
RUN pip install --no-cache-dir --constraint /opt/opledger/constraints.txt \
    "$(echo /opt/opledger/*.whl)[${EXTRAS}]"

# Without that file, Ray's head asks cloud metadata addresses where it is. And with usage statistics
# off, it still posts that they are.
RUN useradd --create-home --uid 1000 opledger \
    && echo '{}' >/home/opledger/ray_bootstrap_config.yaml \
    && chown opledger: /home/opledger/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled://
# Ray would kill a stopped job after 3 seconds, before it has saved and been sealed. Under memory
# pressure it would kill the notaries, though it is training that is large. And it would run them,
# and the ranks, at a low priority.
ENV RAY_JOB_STOP_WAIT_TIME_S=120 \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_worker_niceness=0
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility

USER 1000:1000
WORKDIR /home/opledger
CMD ["opledger", "--help"]
