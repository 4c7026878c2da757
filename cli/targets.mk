.PHONY: bench-replay

bench-replay: ## Measure how many log lines a second `headgate replay` takes
	cargo build --release --locked --package headgate
	python3 cli/bench.py $(TARGET_DIR)/release/headgate
