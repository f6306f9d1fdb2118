"""Job graphs, the stage cache, the Ray session, submission and MLflow."""
