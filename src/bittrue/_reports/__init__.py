"""The summary, the tables of `stats` and `compare`, the HTML report and TensorBoard logs."""
