# From the repository's root: docker build --file deploy/Dockerfile --tag clickleaf .
FROM python:3.15-slim
COPY pyproject.toml constraints.txt README.md /source/
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/constraints.txt '/source[serve,kafka,redis]'

# Compiled kernels serve only the kind of processor that they were compiled on. Any other compiles them again.
ENV NUMBA_CACHE_DIR=/opt/kernels
RUN clickleaf warm && chmod -R a+rX /opt/kernels

USER 10001
EXPOSE 8000
ENTRYPOINT ["clickleaf"]
