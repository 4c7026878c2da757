BENCH_ENV = ENVOY=$(VENV)/bin/envoy HEADGATE_PACE=$(TARGET_DIR)/release/headgate-pace
# The image's sidecar, unless HEADGATE_SIDECAR names another.
IMAGE_SIDECAR = $(or $(abspath $(HEADGATE_SIDECAR)),$$(e2e/build-programs --bin headgate-sidecar)/headgate-sidecar)
LLVM_HOME := $(TARGET_DIR)/llvm

.PHONY: bench soak profile bench-tools
bench: bench-tools ## Measure CPU, latency and memory beside nginx, HAProxy and Envoy; ARGS=--help
	$(BENCH_ENV) HEADGATE_SIDECAR=$(IMAGE_SIDECAR) $(VENV)/bin/python e2e/bench/bench.py $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-llm bench-limiter)

soak: bench-tools ## Watch memory for 20 minutes of changing keys, connections and policies
	$(BENCH_ENV) HEADGATE_SIDECAR=$(IMAGE_SIDECAR) $(VENV)/bin/python e2e/bench/soak.py

profile: bench-tools $(LLVM_HOME)/bin/llvm-profdata ## Record the profile that the image is optimised by (15 minutes)
	.ci/apt-install valgrind xz-utils
	$(BENCH_ENV) PATH=$(VENV)/bin:$(LLVM_HOME)/bin:$$PATH e2e/record-profile

# The LLVM of `rustc -vV`.
$(LLVM_HOME)/bin/llvm-profdata:
	micromamba create -q -y -p $(LLVM_HOME) -c conda-forge llvm-tools=22

bench-tools: venv
	.ci/apt-install nginx libnginx-mod-http-lua libnginx-mod-stream lua-nginx-redis haproxy \
		redis-server wrk nghttp2-client openssl
	cargo build --release --package headgate-pace
