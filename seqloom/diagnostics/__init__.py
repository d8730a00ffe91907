"""Why a run does not learn: `seqloom doctor`, and the pictures of `seqloom plot`."""
