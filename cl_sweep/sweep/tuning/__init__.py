"""`tune`: try a grid on the holdout, rank it for each method, and run the winners on the evaluated split."""
