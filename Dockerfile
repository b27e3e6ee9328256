# The server, on the CPU. docs/install.md says how to run it.
FROM python:3.12-bookworm AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/outrider && /opt/outrider/bin/pip install --no-cache-dir ".[serve]"

FROM python:3.12-slim-bookworm
COPY --from=build /opt/outrider /opt/outrider
RUN useradd --uid 1000 --create-home --home-dir /data outrider
USER 1000
WORKDIR /data
ENV PATH=/opt/outrider/bin:$PATH HF_HOME=/data/huggingface OUTRIDER_CACHE=/data/outrider
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["outrider", "serve", "--host", "0.0.0.0"]
