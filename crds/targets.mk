.PHONY: generate
generate: ## Rewrite the CRDs and the field reference from the types
	UPDATE_GENERATED=1 cargo test -p headgate-crds --test crds generated
