.PHONY: test-sdks test-shared-account
test-sdks: venv ## Test LLM limits with the openai, anthropic and google-genai SDKs
	cargo test --workspace --no-run
	HEADGATE_SIDECAR=$(TARGET_DIR)/debug/headgate-sidecar $(VENV)/bin/pytest --quiet sidecar/tests/llm/sdks

test-shared-account: venv ## Offer ten sidecars 5x a provider's TPM, beside SDK retries alone (7 minutes)
	cargo test --workspace --no-run
	HEADGATE_SIDECAR=$(TARGET_DIR)/debug/headgate-sidecar $(VENV)/bin/python sidecar/tests/llm/sdks/shared_account.py
