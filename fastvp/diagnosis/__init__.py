"""What `fastvp doctor` and `fastvp tune` run: each op on its sample, and the passes of each preset."""
