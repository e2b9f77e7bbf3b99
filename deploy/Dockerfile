# From the repository's root:
#   docker build -f deploy/Dockerfile -t shardwright .
# For GPUs, set BASE to an Ubuntu 24.04 image with the CUDA Toolkit, cuDNN and NCCL.
ARG BASE=debian:12
FROM ${BASE}

# The packages come first, so that a change to the sources does not install them again. The compiler
# stays in the image, because the CPU back end compiles its kernels when a job starts.
WORKDIR /opt/shardwright
COPY cmake/install_packages.sh cmake/packages.txt cmake/
RUN cmake/install_packages.sh make $(cat cmake/packages.txt) && rm -rf /var/lib/apt/lists/*

COPY . .
RUN CCACHE_DISABLE=1 make && find build -mindepth 1 -maxdepth 1 \
  ! -name bin ! -name lib ! -name python -exec rm -r {} +

ENV PATH=/opt/shardwright/build/bin:/opt/shardwright/.venv/bin:$PATH
WORKDIR /data
ENTRYPOINT ["shardwright"]
CMD ["--help"]
