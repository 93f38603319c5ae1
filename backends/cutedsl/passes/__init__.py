"""The planner's passes, one a file. `planner.PASSES` has their order, and each file opens with an example."""
