# Any image with Python 3.11 or later, its venv module and sqlite3.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY ipamgc ipamgc
# The root is read-only at run time, so the bytecode is made here, and never checked against dates.
RUN python3 -m venv /opt/ipamgc \
 && PIP_CONSTRAINT=/src/constraints.txt /opt/ipamgc/bin/pip install --no-cache-dir --no-compile . \
 && /opt/ipamgc/bin/pip uninstall --yes pip setuptools \
 && /opt/ipamgc/bin/python -m compileall -q -f --invalidation-mode unchecked-hash /opt/ipamgc

FROM ${BASE_IMAGE}
# The official images ship their standard library without bytecode.
RUN python3 -m compileall -q -x '/(test|tests|lib2to3|idlelib|site-packages)/' \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
COPY --from=build /opt/ipamgc /opt/ipamgc
ENV PATH=/opt/ipamgc/bin:/usr/local/bin:/usr/bin:/bin PYTHONDONTWRITEBYTECODE=1
USER 65532:65532
EXPOSE 9095
ENTRYPOINT ["ipamgc"]
CMD ["run"]
