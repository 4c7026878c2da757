.PHONY: test-monitoring accuracy-real

HELM_HOME := $(TARGET_DIR)/helm
$(HELM_HOME)/bin/helm:
	micromamba create -q -y -p $(HELM_HOME) -c conda-forge kubernetes-helm=4

test-monitoring: $(if $(shell command -v helm),,$(HELM_HOME)/bin/helm) ## Check the metrics, alerts and dashboard with Prometheus
	.ci/apt-install prometheus
	PATH=$$PATH:$(HELM_HOME)/bin cargo test --workspace --test sidecar -- --ignored mesh::monitoring

# ONLY picks measurements by name.
accuracy-real: ## Measure accuracy and gossip with real processes (half an hour)
	.ci/apt-install nftables iproute2
	HEADGATE_SIDECAR=$(IMAGE_SIDECAR) \
		cargo test --workspace --test sidecar -- --ignored --nocapture --test-threads 1 mesh::measure::$(ONLY)
