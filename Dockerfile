# One image for a head, a worker and a job. PyTorch's wheel brings CUDA, so the host needs only its driver.
FROM python:3.14-slim

# torch.compile needs g++, KubeRay's health checks need wget, and Ray's launcher needs rsync and ssh.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget rsync openssh-client \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/snapsde
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY core core
COPY sweeps sweeps
COPY cluster cluster
COPY dashboards dashboards
COPY cli cli
RUN pip install --no-cache-dir --constraint constraints.txt .

ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL="" \
    MLFLOW_DISABLE_TELEMETRY=true MLFLOW_MODEL_CATALOG_URI=""
RUN useradd --create-home --uid 1000 snapsde
USER 1000
WORKDIR /home/snapsde
CMD ["snapsde", "--help"]
