"""The `feedline` command, and jobs on whole datasets: checks, statistics, previews and conversion."""
