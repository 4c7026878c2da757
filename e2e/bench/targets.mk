BENCH_PYTHON = ENVOY=$(VENV)/bin/envoy HEADGATE_PACE=$(TARGET_DIR)/release/headgate-pace \
	HEADGATE_SIDECAR=$${HEADGATE_SIDECAR:-$(TARGET_DIR)/release/headgate-sidecar} $(VENV)/bin/python

.PHONY: bench soak bench-tools
bench: bench-tools ## Measure CPU, latency and memory beside nginx, HAProxy and Envoy; ARGS=--help
	$(BENCH_PYTHON) e2e/bench/bench.py $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-llm bench-limiter)

soak: bench-tools ## Watch memory for 20 minutes of changing keys, connections and policies
	$(BENCH_PYTHON) e2e/bench/soak.py

bench-tools: venv
	.ci/apt-install nginx libnginx-mod-http-lua libnginx-mod-stream lua-nginx-redis haproxy \
		redis-server wrk nghttp2-client openssl
	cargo build --release --package headgate-sidecar --package headgate-pace
