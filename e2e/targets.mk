.PHONY: image cluster-tools test-cluster demo-cluster bench-cluster lint-e2e

image: ## Build target/headgate-image.tar (PROFILE=dev is quicker)
	e2e/build-image

cluster-tools: ## Install the programs of the throw-away cluster
	e2e/cluster install

test-cluster: ## Run the tests on a throw-away Kubernetes cluster
	e2e/run

lint-e2e:
	cargo clippy --workspace --test cluster --locked -- --deny warnings
