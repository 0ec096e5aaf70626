"""A checkpoint for code: a pull request that an AI wrote needs a stated intent and a person's approval."""
