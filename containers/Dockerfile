# In the clone:  docker build -t resnet-horovod -f containers/Dockerfile .
# For GPUs add:  --build-arg BASE=nvidia/cuda:12.8.1-devel-ubuntu24.04 --build-arg SETUP=--cuda
ARG BASE=debian:12
FROM ${BASE}
ARG SETUP=--mpi=wheel
WORKDIR /opt/resnet-horovod
COPY pyproject.toml README.md config.sh ./
COPY containers containers
COPY requirements requirements
COPY resnet resnet
COPY scripts scripts
RUN containers/install.sh ${SETUP}
ENV PATH=/opt/venv/bin:${PATH}
CMD ["resnet", "doctor"]
