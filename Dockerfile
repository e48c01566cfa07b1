# Two images with the same static binary: by default Debian with Python, and with `--target static`
# the binary alone.
ARG BUILD_IMAGE=docker.io/library/rust:1-bookworm
ARG RUNTIME_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
ARG CARGO_BUILD_JOBS=default
WORKDIR /src

# The dependencies are a layer of their own, which a change to src/ leaves cached.
COPY Cargo.toml Cargo.lock ./
COPY scripts/build-static scripts/
RUN mkdir src && touch src/lib.rs && echo 'fn main() {}' > src/main.rs \
    && scripts/build-static \
    && rm -r src

COPY src src
# COPY keeps modification times, and Cargo would take older files for the empty ones above.
RUN touch src/lib.rs src/main.rs && binary=$(scripts/build-static) && cp "$binary" /leasehold

FROM scratch AS static
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /leasehold /usr/local/bin/leasehold
LABEL org.opencontainers.image.title="leasehold" \
      org.opencontainers.image.licenses="MIT OR Apache-2.0"
WORKDIR /app
USER 65532:65532
EXPOSE 9464
ENTRYPOINT ["/usr/local/bin/leasehold"]
CMD ["run"]

FROM ${RUNTIME_IMAGE}
# What handlers need, as Debian packages.
ARG HANDLER_PACKAGES=python3
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini ${HANDLER_PACKAGES} \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /leasehold /usr/local/bin/leasehold

LABEL org.opencontainers.image.title="leasehold" \
      org.opencontainers.image.licenses="MIT OR Apache-2.0"
WORKDIR /app
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 9464
# tini reaps what handlers orphan. It signals the daemon alone, so handlers outlive a drain's start.
ENTRYPOINT ["tini", "--", "leasehold"]
CMD ["run"]
