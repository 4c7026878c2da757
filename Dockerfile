# The image of `make image`, for those who do not build on Linux:
#
#   docker build --tag localhost/headgate:dev .
#
# This file has not been tried, as the project's tests run without a container engine.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN SOURCE_DATE_EPOCH=0 RUSTC_WRAPPER=/src/e2e/link-statically \
      cargo build --locked --release --bins --package headgate-sidecar --package headgate-operator \
 && mkdir /image \
 && strip -o /image/headgate-sidecar target/release/headgate-sidecar \
 && strip -o /image/headgate-operator target/release/headgate-operator \
 && install -D -m 644 /etc/ssl/certs/ca-certificates.crt /image/etc/ssl/certs/ca-certificates.crt \
 && cp LICENSE /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENV PATH=/bin:/
CMD ["/headgate-sidecar"]
