# Each folder's own targets are in its targets.mk.
SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := help
.NOTPARALLEL:

export PATH := $(PATH):/usr/sbin
TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
VENV := $(TARGET_DIR)/venv

include $(wildcard */targets.mk */*/targets.mk */*/*/targets.mk)

.PHONY: help test test-rust venv lint lint-rust lint-shell lint-python
help: ## List these targets
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sort | sed -E 's/:.*## /\t/' | expand -t 18

test: lint test-rust test-proxy test-sdks test-envoy test-monitoring test-cluster ## Run the linters and all tests

test-rust: ## Run the tests that need only Rust
	cargo test --workspace --locked

lint: lint-rust lint-e2e lint-shell lint-python lint-chart ## Run the linters

venv: $(VENV)/installed
$(VENV)/installed: requirements-dev.txt
	python3 -m venv $(VENV) || { .ci/apt-install python3-venv && python3 -m venv $(VENV); }
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

lint-rust:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- --deny warnings

lint-shell:
	.ci/apt-install shellcheck
	git grep -lE '^#!.*\b(ba)?sh$$' | xargs shellcheck

lint-python: venv
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/ruff check
	git ls-files '*.py' | grep -vE '/(test_[^/]*|conftest)\.py$$' | xargs dirname | sort -u | xargs -n 1 $(VENV)/bin/mypy
