"""Run the analysis over a store, redoing only what a write has touched."""
