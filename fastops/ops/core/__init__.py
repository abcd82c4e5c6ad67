"""What every op builds on: registration, checks, dtypes, layouts, costs and copies."""
