"""Models from and for other libraries. Only an export, which checks itself in its library, needs that installed."""
