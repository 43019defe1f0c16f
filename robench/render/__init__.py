"""Result records to tables, plots and reports."""
