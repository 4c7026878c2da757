.PHONY: accuracy bench-limiter
accuracy: ## Simulate up to 1,000 pods against a central counter, and rewrite docs/accuracy.md
	cargo test --release -p headgate-limiter --test limiter -- --ignored --nocapture every_target_is_met

bench-limiter: ## Time one decision in process, beside governor
	cargo bench -p headgate-limiter --features bench --bench decide
