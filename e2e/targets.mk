.PHONY: image test-image cluster-tools test-cluster demo-cluster bench-cluster lint-chart lint-e2e

image: ## Build target/headgate-image.tar (PROFILE=dev is quicker)
	e2e/build-image

test-image: ## Check the image's format, size and reproducibility (PROFILE=dev is quicker)
	e2e/check-image

cluster-tools: ## Install the programs of the throw-away cluster
	e2e/cluster install

test-cluster: ## Run the tests on a throw-away Kubernetes cluster
	e2e/run

demo-cluster: ## Take a limit from dry-run to enforcing on the throw-away cluster
	e2e/demo

bench-cluster: ## Measure apply-to-enforced on 30 pods, and the start and memory of a pod's sidecar
	PROFILE=$(or $(PROFILE),release) e2e/run timings:: --ignored --nocapture --test-threads 1

lint-chart:
	e2e/lint-chart

lint-e2e:
	cargo clippy --workspace --test cluster --locked -- --deny warnings
