"""The results of a run, as rows, Markdown tables, a CSV file and a plot."""
