"""Chooses schedules: `search` lists and ranks them by the cost `model`, and plans the best until one fits."""
