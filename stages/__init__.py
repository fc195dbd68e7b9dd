"""One entry-point module per stage of dvc.yaml."""
