"""The planner's passes. `planner.plan_grid` runs them in order."""
