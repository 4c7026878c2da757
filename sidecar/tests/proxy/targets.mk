.PHONY: test-proxy test-proxy-long

test-proxy: venv ## Test the proxy with curl, nginx, Redis, gRPC and WebSockets
	.ci/apt-install curl nginx openssl redis-server
	cargo test --workspace --no-run
	HEADGATE_SIDECAR=$(TARGET_DIR)/debug/headgate-sidecar $(VENV)/bin/pytest --quiet sidecar/tests/proxy

test-proxy-long: ## Pass 5 GB each way through the proxy, and wait out its body timeout
	cargo test --workspace --test sidecar -- --ignored --nocapture proxy::bad_input::long proxy::memory::long
