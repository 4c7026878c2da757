.PHONY: bench-llm
bench-llm: ## Time LLM metering in process
	cargo bench --locked -p headgate-llm --bench metering
