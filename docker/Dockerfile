# From the repository's root:  docker build -f docker/Dockerfile -t detlib .
# For NVIDIA's own apex.amp, add:  --build-arg BASE=nvcr.io/nvidia/pytorch:25.04-py3
ARG BASE=pytorch/pytorch:2.11.0-cuda12.8-cudnn9-runtime
FROM ${BASE}

# Triton builds its launcher with a C compiler on first use.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev \
    && rm -rf /var/lib/apt/lists/*

# The NGC images with apex.amp pin an older torch than detlib needs. apex.amp is plain Python, and
# runs on the newer one. Their pytorch-triton would clash with the triton that torch brings.
ENV PIP_CONSTRAINT="" PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_CACHE_DIR=1
RUN python -m pip uninstall -y pytorch-triton \
    && python -m pip install torch==2.11.0 torchvision==0.26.0

COPY pyproject.toml setup.py README.md /opt/detlib/
COPY configs /opt/detlib/configs
COPY detlib /opt/detlib/detlib
RUN python -m pip install "/opt/detlib[chart,onnx,timm]" && python -c "import detlib.engine"

WORKDIR /workspace
CMD ["detlib", "--help"]
