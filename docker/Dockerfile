# From the repository's root:  docker build -f docker/Dockerfile -t detlib .
# Any base with torch 2.11 or later will do, NVIDIA's NGC images included: --build-arg BASE=...
ARG BASE=pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime
FROM ${BASE}

# Triton builds its launcher with a C compiler on first use.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1
COPY pyproject.toml setup.py README.md /opt/detlib/
COPY configs /opt/detlib/configs
COPY detlib /opt/detlib/detlib

# The base's compiled packages, such as apex, only work with the base's own torch. Pinned, it is
# never replaced: pip refuses a base whose torch is too old.
RUN python -m pip list --format freeze | grep -E '^(torch|torchvision)==' > /opt/detlib/base.txt \
    && python -m pip install -r /opt/detlib/base.txt "/opt/detlib[chart,onnx,timm]" \
    && python -c "import detlib.engine"

WORKDIR /workspace
CMD ["detlib", "--help"]
