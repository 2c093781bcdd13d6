"""Open Catalyst 2020: its data sets, downloads and leaderboard files."""
