# `make help` lists the targets. e2e/README.md says where each kind of test lives.
SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := help
.NOTPARALLEL:
# Only targets with a slash in their name are files.
.PHONY: $(shell grep -oE '^[a-z0-9-]+:' Makefile | tr -d :)

TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
VENV := $(TARGET_DIR)/venv
export PATH := $(PATH):/usr/sbin

DEBUG_SIDECAR = HEADGATE_SIDECAR=$(TARGET_DIR)/debug/headgate-sidecar
# The image's sidecar, unless HEADGATE_SIDECAR names another.
IMAGE_SIDECAR = HEADGATE_SIDECAR=$(or $(abspath $(HEADGATE_SIDECAR)),$$(e2e/build-programs --bin headgate-sidecar)/headgate-sidecar)
PLAIN_SIDECAR = $(if $(HEADGATE_SIDECAR),,HEADGATE_PLAIN_SIDECAR=$(TARGET_DIR)/release/headgate-sidecar)
MODEL_SERVER_TESTS = e2e/clients/llm/test_model_servers.py e2e/clients/llm/test_two_slots.py
BENCH_ENV = ENVOY=$(VENV)/bin/envoy HEADGATE_PACE=$(TARGET_DIR)/release/headgate-pace LITELLM_VENV=$(TARGET_DIR)/litellm

help:
	@sed -nE 's/^##@ (.*)/\n\1/p; s/^([a-z0-9-]+):.*## /  \1\t/p' Makefile | expand -t 23

##@ Build

image: ## Build target/headgate-image.tar (PROFILE=dev is quicker)
	e2e/build-image

generate: ## Rewrite the CRDs and the field reference from the types
	UPDATE_GENERATED=1 cargo test -p headgate-crds --test crds generated

profile: bench-tools ## Record the profile that the image is optimised by
	.ci/apt-install xz-utils
	rustup component add llvm-tools
	$(BENCH_ENV) PATH=$(VENV)/bin:$$PATH e2e/record-profile

demo-cluster: ## Take a limit from dry-run to enforcing on the throw-away cluster
	e2e/demo

##@ Tests that CI runs

test: lint test-rust test-proxy test-memory test-sdks test-model-servers test-envoy test-monitoring test-postgres test-cluster ## Run all of this group

lint: lint-rust lint-dependencies lint-shell lint-python lint-chart lint-workflows ## Run the linters

lint-rust:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- --deny warnings
	cargo clippy --workspace --test cluster --locked -- --deny warnings

lint-dependencies:
	.ci/tool cargo-deny --locked check --hide-inclusion-graph bans licenses sources

lint-shell:
	.ci/apt-install shellcheck
	git grep -lE '^#!.*\b(ba)?sh$$' | xargs shellcheck

lint-python: venv
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	git ls-files '*.py' | grep -vE '/(test_[^/]*|conftest)\.py$$' | xargs dirname | sort -u | xargs -n 1 $(VENV)/bin/mypy

lint-chart:
	e2e/lint-chart

lint-workflows:
	.ci/tool actionlint .github/workflows/*.yml

# Tests with real sidecars mostly wait, so twice as many run at once as there are cores.
test-rust: ## Run the tests that need only Rust
	cargo test --workspace --locked -- --test-threads $$((2 * $$(getconf _NPROCESSORS_ONLN)))

test-proxy: venv debug-build ## Test the proxy with curl, nginx, Redis, gRPC, WebSockets, ingresses, MCP and Chromium (or CHROMIUM)
	.ci/apt-install caddy curl nginx openssl redis-server $(if $(CHROMIUM),,chromium-headless-shell)
	TRAEFIK=$$(.ci/tool --folder traefik)/traefik $(DEBUG_SIDECAR) $(VENV)/bin/pytest --quiet e2e/clients/proxy \
		--ignore e2e/clients/proxy/test_overload.py

test-memory: venv debug-build ## Overload a sidecar in a memory cgroup of 64 MiB; needs root
	.ci/apt-install nginx openssl
	$(DEBUG_SIDECAR) $(VENV)/bin/pytest --quiet e2e/clients/proxy/test_overload.py -k mix

test-sdks: venv debug-build ## Test LLM limits and egress with the openai, anthropic, google-genai and boto3 SDKs
	.ci/apt-install nginx openssl
	$(DEBUG_SIDECAR) $(VENV)/bin/pytest --quiet e2e/clients/llm $(MODEL_SERVER_TESTS:%=--ignore %)

test-model-servers: venv debug-build ## Test charges and `share` with a real llama.cpp and Ollama
	LLAMA_SERVER=$$(.ci/tool --folder llama-server)/llama-server OLLAMA=$$(.ci/tool --folder ollama)/ollama \
		$(DEBUG_SIDECAR) $(VENV)/bin/pytest --quiet $(MODEL_SERVER_TESTS)

test-envoy: venv ## Test the rate limit service with real Envoys
	ENVOY=$(VENV)/bin/envoy cargo test --workspace --test sidecar -- --ignored envoy::

test-monitoring: ## Check the metrics, alerts and dashboard with Prometheus
	.ci/apt-install prometheus
	PATH=$$(.ci/tool --folder helm):$$PATH cargo test --workspace --test sidecar -- --ignored mesh::monitoring

test-postgres: ## Test the ledger on a real PostgreSQL, with TLS and an outage
	.ci/apt-install postgresql
	cargo test --workspace --lib -- --ignored ledger::postgres --skip measure

test-cluster: ## Test the image and the chart on a throw-away Kubernetes cluster
	e2e/run

##@ Tests that are slow, or need the internet

audit: ## Check the dependencies against RustSec's advisories, which it fetches from GitHub
	.ci/tool cargo-deny --locked check advisories

fuzz: ## Fuzz each of the project's parsers for FUZZ_SECONDS (180); ONLY picks targets
	e2e/fuzz/run $(ONLY)

test-upgrade: ## Upgrade a cluster from the last release; RELEASED_IMAGE may name a ready archive of it
	e2e/upgrade

test-ledger: ## Reconcile the ledger with clients' counts on a cluster, through faults and a move to PostgreSQL
	.ci/apt-install postgresql
	e2e/run --ignored --nocapture operator::alone::ledger

test-image: ## Check the image's format, size and reproducibility (PROFILE=dev is quicker)
	e2e/check-image

test-proxy-long: ## Pass 5 GB each way through the proxy
	cargo test --workspace --test sidecar -- --ignored --nocapture proxy::memory::long

test-memory-long: venv ## Fill and overload a release build in a memory cgroup of 256 MiB; needs root
	.ci/apt-install nginx openssl
	cargo build --release -p headgate-sidecar
	MEMORY_MIB=256 HEADGATE_SIDECAR=$(TARGET_DIR)/release/headgate-sidecar $(VENV)/bin/pytest --quiet -s e2e/clients/proxy/test_overload.py

test-release: ## Publish, sign and verify a development build, on a registry of its own
	.ci/release/rehearse

test-shared-account: venv debug-build ## Offer ten sidecars 5x a provider's TPM, beside SDK retries alone (7 minutes)
	$(DEBUG_SIDECAR) $(VENV)/bin/python e2e/clients/llm/shared_account.py

soak: bench-tools ## Watch memory for 20 minutes of changing keys, connections and policies
	$(BENCH_ENV) $(IMAGE_SIDECAR) $(VENV)/bin/python e2e/bench/soak.py

##@ Measurements

bench: bench-tools $(if $(HEADGATE_SIDECAR),,plain-build) ## Measure CPU, latency and memory beside nginx, HAProxy, Envoy and LiteLLM; ARGS=--help
	$(BENCH_ENV) $(PLAIN_SIDECAR) $(IMAGE_SIDECAR) $(VENV)/bin/python e2e/bench/bench.py $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-llm bench-limiter)

bench-limiter: ## Time one decision in process, beside governor
	cargo bench -p headgate-limiter --features bench --bench decide

bench-shedding: bench-tools ## Overload three apps behind maxInFlight: Auto and behind Envoy (10 minutes)
	$(BENCH_ENV) $(IMAGE_SIDECAR) $(VENV)/bin/python e2e/bench/shedding.py $(ONLY)

bench-llm: ## Time LLM metering in process
	cargo bench --locked -p headgate-llm --bench metering

bench-replay: ## Measure how many log lines a second `headgate replay` takes
	cargo build --release --locked --package headgate
	python3 e2e/bench/replay.py $(TARGET_DIR)/release/headgate

bench-ledger: ## Measure the built-in ledger's writes, and PostgreSQL with KEYS (10 million) keys
	.ci/apt-install postgresql
	cargo test --workspace --test ledger -- --ignored --nocapture measure
	cargo test --workspace --lib -- --ignored --nocapture ledger::postgres::tests::measure

bench-cluster: ## Measure apply-to-enforced on 30 pods, and the start and memory of a pod's sidecar
	PROFILE=$(or $(PROFILE),release) e2e/run timings:: --ignored --nocapture --test-threads 1

scale: ## Measure the operator with 1,000 policies and 2,000 sidecars (PROFILE=dev is quicker)
	PROFILE=$(or $(PROFILE),release) e2e/run --ignored --nocapture operator::alone::scale

scale-consumers: ## Measure a change to one of 50,000 consumers, on the throw-away cluster (PROFILE=dev is quicker)
	PROFILE=$(or $(PROFILE),release) e2e/run --ignored --nocapture fifty_thousand_consumers

accuracy: ## Simulate up to 1,000 pods against a central counter, and rewrite the tables of docs/accuracy.md and docs/measurements.md; ONLY picks a table
	cargo test --release -p headgate-limiter --test limiter -- --ignored --nocapture rewrite_$(ONLY)

simulate: ## Check the protocol's invariants under thousands of seeds, and at two million keys
	SEEDS_TIMES=20 cargo test --release -p headgate-limiter --test limiter -- --include-ignored chaos:: exactness:: many_keys:: after_any_fault
	SEEDS_TIMES=20 cargo test --release -p headgate-ledger --test ledger simulation::

accuracy-real: ## Measure accuracy and gossip with real processes (half an hour); ONLY picks by name
	.ci/apt-install nftables iproute2
	$(IMAGE_SIDECAR) \
		cargo test --workspace --test sidecar -- --ignored --nocapture --test-threads 1 mesh::measure::$(ONLY)

##@ Tools, which the targets above install as they need them

cluster-tools: ## Install the programs of the throw-away cluster
	e2e/cluster install

bench-tools: venv
	.ci/apt-install nginx libnginx-mod-http-lua libnginx-mod-stream lua-nginx-redis haproxy \
		redis-server wrk nghttp2-client openssl
	cargo build --release --package headgate-pace

plain-build:
	cargo build --release --locked --package headgate-sidecar

# With the features of `cargo test`, so that nothing is compiled twice.
debug-build:
	cargo test --workspace --no-run

venv: $(VENV)/installed
$(VENV)/installed: requirements-dev.txt
	python3 -m venv $(VENV) || { .ci/apt-install python3-venv && python3 -m venv $(VENV); }
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@
