# From the repository's root:
#   docker build -f deploy/Dockerfile -t shardwright .
# The build fails unless BASE has the CUDA Toolkit, cuDNN and NCCL. For an image with no GPU support:
#   docker build -f deploy/Dockerfile -t shardwright --build-arg BASE=debian:12 --build-arg CUDA=OFF .
ARG BASE=nvidia/cuda:13.1.1-cudnn-devel-ubuntu24.04
FROM ${BASE}

# The packages come first, so that a change to the sources does not install them again. The compiler
# stays in the image, because the CPU back end compiles its kernels when a job starts.
WORKDIR /opt/shardwright
COPY cmake/install_packages.sh cmake/packages.txt cmake/
RUN cmake/install_packages.sh make $(cat cmake/packages.txt) && rm -rf /var/lib/apt/lists/*

COPY . .
ARG CUDA=REQUIRED
RUN make configure && cmake --preset default -DSHARDWRIGHT_CUDA=${CUDA} && CCACHE_DISABLE=1 make && \
  find build -mindepth 1 -maxdepth 1 ! -name bin ! -name lib ! -name python -exec rm -r {} + && \
  rm -f build/bin/with-fake-gpus

ENV PATH=/opt/shardwright/build/bin:/opt/shardwright/.venv/bin:$PATH
WORKDIR /data
ENTRYPOINT ["shardwright"]
CMD ["--help"]
