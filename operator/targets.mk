.PHONY: scale

scale: ## Measure the operator with 1,000 policies and 2,000 sidecars (PROFILE=dev is quicker)
	PROFILE=$(or $(PROFILE),release) e2e/run --ignored --nocapture operator::alone::scale
