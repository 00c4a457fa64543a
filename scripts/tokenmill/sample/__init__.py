"""Give each document its fate, by holdouts and budgets, and copy the chosen ones into parts."""
