"""Why a loop is slow, and which fixes help: `explain`, `tune` and `observe`."""
