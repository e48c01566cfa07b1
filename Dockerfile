# The two images must agree on glibc: the runtime's can be no older than the builder's.
ARG BUILD_IMAGE=docker.io/library/rust:1-bookworm
ARG RUNTIME_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
ARG CARGO_BUILD_JOBS=default
WORKDIR /src

# The dependencies are a layer of their own, which a change to src/ leaves cached.
COPY Cargo.toml Cargo.lock ./
RUN mkdir src && touch src/lib.rs \
    && cargo build --release --locked --lib \
    && rm -r src

COPY src src
# COPY keeps modification times, and Cargo would take an older lib.rs for the empty one above.
RUN touch src/lib.rs && cargo build --release --locked --bin leasehold

FROM ${RUNTIME_IMAGE}
# What handlers need, as Debian packages.
ARG HANDLER_PACKAGES=python3
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates tini ${HANDLER_PACKAGES} \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/leasehold /usr/local/bin/leasehold

LABEL org.opencontainers.image.title="leasehold" \
      org.opencontainers.image.licenses="MIT OR Apache-2.0"
WORKDIR /app
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
EXPOSE 9464
# tini reaps what handlers orphan. It signals the daemon alone, so handlers outlive a drain's start.
ENTRYPOINT ["tini", "--", "leasehold"]
CMD ["run"]
