.PHONY: test-envoy
test-envoy: venv ## Test the rate limit service with real Envoys
	ENVOY=$(VENV)/bin/envoy cargo test --workspace --test sidecar -- --ignored envoy::
